"""What a run starts from: a model, its data, an optimizer and a length."""

import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gencore import UserError
from gencore.console import say, warn
from gencore.data import Source
from gencore.processes import World
from gencore.runs import Run, load_weights
from gencore.training import EMA, fast_optimizer
from seqaware_ddpm.config import Config, Optim
from seqaware_ddpm.ddpm import DDPM
from seqaware_ddpm.images import open_images
from seqaware_ddpm.muon import Muon
from seqaware_ddpm.original_settings import data_folder
from seqaware_ddpm.trained import design_of, read_ddpm


def first_model(run: Run[Config], world: World) -> tuple[DDPM, Config]:
    """Also returns the settings, with what came from `init_from` filled in."""
    config = replace(run.config, resume_training=False)  # not a setting to repeat elsewhere
    start = read_ddpm(config.init_from) if config.init_from and run.is_new else None
    if start is not None:
        design = design_of(start)
        # Dropout is the one choice in the model that the weights leave free.
        sizes = replace(design.model, dropout=config.model.dropout)
        config = replace(config, model=sizes, diffusion=design.diffusion, pixels=design.pixels)
        config = config.resolved()
        say(f"Starting from {config.init_from}, with its {sizes.image_size} px UNet and schedule.")
    world.seed(config.seed)
    model = DDPM(config.design())
    if start is not None:
        load_weights(model, start.tensors, str(config.init_from))
    elif config.model.ch * min(config.model.ch_mult) == config.model.num_groups:
        warn(
            "blocks with one channel in a norm group cannot see the time. Lower --model.num-groups."
        )
    say(f"{sum(p.numel() for p in model.parameters()):,} parameters.")
    return model.to(world.device), config


def training_images(config: Config, world: World) -> Source:
    if config.data is None and config.preset != "demo":
        raise UserError(f"The preset {config.preset} needs --data. Without data, use the demo.")
    size = config.model.image_size
    if config.dataset != "CIFAR10" or config.data != data_folder(config.exp, "CIFAR10", None):
        return open_images(config.data, config.source, size)
    if world.size > 1:  # one rank downloads
        world.on_main(lambda: open_images(config.data, config.source, size, is_cifar=True).name)
    return open_images(config.data, config.source, size, is_cifar=True)


def with_length(config: Config, samples: int | None) -> tuple[Config, int]:
    """The settings with `epochs` as `max_steps`, and the steps in an epoch (0 for a stream)."""
    batch = config.global_batch_size
    if samples is None:
        if config.epochs:
            raise UserError(
                f"{config.data} is a stream of unknown length, so it has no epochs. Give the "
                "run's length with --max-steps."
            )
        if config.snapshot_freq:
            warn("a stream has no epochs, so no snapshots are written. --keep-every counts steps.")
        return config, 0
    if samples < batch:
        warn(f"there are only {samples} images, so each batch of {batch} repeats some.")
    epoch_steps = max(1, samples // batch)
    if config.epochs:
        config = replace(config, max_steps=config.epochs * epoch_steps)
        say(f"{config.epochs} epochs of {samples:,} images are {config.max_steps:,} steps.")
    return config, epoch_steps


def make_average(model: DDPM, config: Config) -> EMA[DDPM]:
    """It equals the weights after the first update, and for ever if `ema` is off."""
    start = 2 if config.ema else sys.maxsize
    return EMA(model, config.ema_rate, start=start, warmup=config.ema_warmup)


def make_optimizer(
    parameters: Iterable[Tensor], optim: Optim, world: World
) -> torch.optim.Optimizer:
    """Each kind takes only the settings that the original hands it."""
    decay = {"weight_decay": optim.weight_decay}
    adam = {**decay, "betas": (optim.beta1, optim.beta2)}
    kinds: dict[str, tuple[type[torch.optim.Optimizer], dict[str, Any]]] = {
        "Adam": (torch.optim.Adam, {**adam, "eps": optim.eps, "amsgrad": optim.amsgrad}),
        "AdamW": (torch.optim.AdamW, adam),
        "RMSProp": (torch.optim.RMSprop, decay),
        "SGD": (torch.optim.SGD, {"momentum": 0.9}),
        "Muon": (Muon, {**adam, "eps": optim.eps, "fused": world.kind == "cpu" or None}),
    }
    kind, settings = kinds[optim.optimizer]
    return fast_optimizer(kind, parameters, world, lr=optim.lr, **settings)
