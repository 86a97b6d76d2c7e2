"""AdamW, as in the original, or Muon with the rates that suit a small DiT."""

from typing import Any

import torch

from gencore.processes import World
from gencore.training import fast_optimizer
from gencore.training.muon import Muon
from mdt_latent.config import Config
from mdt_latent.model import DiT

_ITERATIONS = 3  # the paper has 5; at these widths the other two cost more than they give
# Both as multiples of the learning rate. The condition's layers stay at 1: their inputs hardly
# vary, so AdamW's steps all pull one way, and larger ones drown the class.
_MATRIX_STEP = 4.0  # root mean square of an update
_VECTOR_RATE = 20.0  # for biases and embeddings


def make_optimizer(model: DiT, config: Config, world: World) -> torch.optim.Optimizer:
    settings: dict[str, Any] = {"betas": config.betas, "eps": config.eps}
    settings |= {"lr": config.lr, "weight_decay": config.weight_decay}
    if config.optimizer == "adamw":
        return fast_optimizer(torch.optim.AdamW, model.parameters(), world, **settings)
    matrices, vectors, conditioning = [], [], []
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        if not name.endswith("weight") or name.startswith("y_embedder"):
            vectors.append(parameter)
        elif "adaLN" in name or name.startswith("t_embedder"):
            conditioning.append(parameter)
        else:
            matrices.append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": matrices},
        {"params": vectors, "lr_scale": _VECTOR_RATE},
        {"params": conditioning},
    ]
    return Muon(groups, matrices, size=_MATRIX_STEP, iterations=_ITERATIONS, **settings)
