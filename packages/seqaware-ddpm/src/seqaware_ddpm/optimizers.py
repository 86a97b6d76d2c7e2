"""The optimizer and the weight average, as the settings describe them."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gencore.processes import World
from gencore.training import EMA, fast_optimizer
from gencore.training.muon import Muon
from seqaware_ddpm.config import Config, Optim
from seqaware_ddpm.ddpm import DDPM

_MAX_IMAGE_CHANNELS = 3


def make_average(model: DDPM, config: Config) -> EMA[DDPM]:
    """It equals the weights after the first update, and for ever if `ema` is off."""
    start = 2 if config.ema else sys.maxsize
    return EMA(model, config.ema_rate, start=start, warmup=config.ema_warmup)


def make_optimizer(
    parameters: Iterable[Tensor], optim: Optim, world: World
) -> torch.optim.Optimizer:
    """Each kind takes only the settings that the original hands it."""
    decay = {"weight_decay": optim.weight_decay}
    adam: dict[str, Any] = {**decay, "betas": (optim.beta1, optim.beta2)}
    if optim.optimizer == "Muon":
        weights = list(parameters)
        hidden = [w for w in weights if w.ndim == 4 and min(w.shape[:2]) > _MAX_IMAGE_CHANNELS]
        return Muon(weights, hidden, lr=optim.lr, eps=optim.eps, **adam)
    kinds: dict[str, tuple[type[torch.optim.Optimizer], dict[str, Any]]] = {
        "Adam": (torch.optim.Adam, {**adam, "eps": optim.eps, "amsgrad": optim.amsgrad}),
        "AdamW": (torch.optim.AdamW, adam),
        "RMSProp": (torch.optim.RMSprop, decay),
        "SGD": (torch.optim.SGD, {"momentum": 0.9}),
    }
    kind, settings = kinds[optim.optimizer]
    return fast_optimizer(kind, parameters, world, lr=optim.lr, **settings)
