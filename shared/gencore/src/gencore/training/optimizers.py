"""The optimizer that a `TrainingConfig` describes."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gencore.processes import World, gaudi
from gencore.settings import TrainingConfig
from gencore.training.muon import Muon
from gencore.training.parallel import is_sharded


def make_optimizer(
    model: nn.Module,
    config: TrainingConfig,
    world: World,
    *,
    is_hidden: Callable[[str, Tensor], bool] = lambda _name, weight: weight.ndim > 1,
    groups: list[dict[str, Any]] | None = None,
    **muon: Any,
) -> Optimizer:
    """Call it after `distribute`. The keywords concern Muon alone.

    It orthogonalises the weights for whose name and tensor `is_hidden` holds. `groups` may give
    parameters an `lr_scale`, and the rest are `Muon`'s own keywords.
    """
    named = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    shared: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay}
    adam: dict[str, Any] = {"betas": config.betas, "eps": config.eps}
    if config.optimizer == "muon":
        hidden = [weight for name, weight in named.items() if is_hidden(name, weight)]
        return Muon(groups or named.values(), hidden, **shared, **adam, **muon)
    kinds: dict[str, tuple[type[Optimizer], dict[str, Any]]] = {
        "adamw": (torch.optim.AdamW, adam),
        "adam": (torch.optim.Adam, adam | {"amsgrad": config.amsgrad}),
        "rmsprop": (torch.optim.RMSprop, {"eps": config.eps}),
        "sgd": (torch.optim.SGD, {"momentum": config.betas[0]}),
    }
    kind, own = kinds[config.optimizer]
    return fast_optimizer(kind, named.values(), world, **shared, **own)


def fast_optimizer(
    kind: type[Optimizer], parameters: Iterable[Tensor], world: World, **settings: Any
) -> Optimizer:
    """A torch optimizer over the trainable parameters, fused where torch has a kernel for it."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    is_whole_sgd = kind is torch.optim.SGD and not any(map(is_sharded, trainable))
    if (kind in (torch.optim.Adam, torch.optim.AdamW) or is_whole_sgd) and world.kind != "hpu":
        settings.setdefault("fused", True)
    optimizer = kind(trainable, **settings)
    return gaudi.fused_adamw(optimizer, trainable) if world.fused_adamw else optimizer
