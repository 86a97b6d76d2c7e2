"""From settings to what a run starts from: a model, its data, an optimizer and an average."""

import math
import re
import sys
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from gencore.console import say, warn
from gencore.data import Source
from gencore.layers import swap_in_cpu_kernels
from gencore.processes import World
from gencore.runs import Run, load_weights
from gencore.settings import flatten, to_plain
from gencore.training import AUGMENT_LABEL_COUNT, EMA, Muon, augment, fast_optimizer, may_overfit
from seqaware_ddpm.config import Architecture, Config, Optim
from seqaware_ddpm.data.images import open_images
from seqaware_ddpm.method.autoguidance import Guide
from seqaware_ddpm.method.light_unet import LightUNet
from seqaware_ddpm.method.noise_schedule import alpha_bars
from seqaware_ddpm.method.objective import SequenceObjective, min_snr_weights
from seqaware_ddpm.method.unet import UNet
from seqaware_ddpm.original.settings import data_folder
from seqaware_ddpm.pipeline import Network, design_of, new_network, read_ddpm, split_weights
from seqaware_ddpm.process import Process

_MAX_IMAGE_CHANNELS = 3
_NOT_HIDDEN = "temb|modulation|augment_proj|linear_out"


def model_and_images(run: Run[Config], world: World) -> tuple[Network, Source, Config]:
    """Also returns the settings, with what came from `init_from` or the data filled in."""
    config = replace(run.config, resume_training=False)  # not a setting to repeat elsewhere
    start = read_ddpm(config.init_from) if config.init_from and run.is_new else None
    if start is not None:
        values = flatten(to_plain(design_of(start)))
        # The weights leave dropout and the sampler free.
        fixed = {
            k: v for k, v in values.items() if not k.startswith(("model.dropout", "sampling."))
        }
        if config.is_typed("model.image_size"):
            fixed |= _at_size(design_of(start).model, config.model.image_size)
        if config.preset == "modern":  # its own values suit a short run from scratch
            names = ("sampling.sigma_min", "sampling.guidance", "sampling.guidance_sigma_max")
            own = {key: values[key] for key in names}
            own |= {"snr_gamma": start.config.get("snr_gamma"), "sampling.timesteps": 15}
            fixed |= {key: value for key, value in own.items() if not config.is_typed(key)}
        config = config.adopt(fixed, str(config.init_from)).resolved()
        say(f"Starting from {config.init_from}, with its UNet and schedule.")
    source = _training_images(config, world)
    config = _against_overfitting(config, source)
    world.seed(config.seed)
    model = new_network(config.design())
    if start is not None:
        load_weights(model, split_weights(start)[0], str(config.init_from))
    elif (
        isinstance(model, UNet)
        and config.model.ch * min(config.model.ch_mult) == config.model.num_groups
    ):
        warn(
            "blocks with one channel in a norm group cannot see the time. Lower --model.num-groups."
        )
    if config.augment:
        model.read_augment_labels(AUGMENT_LABEL_COUNT)
    say(f"{sum(p.numel() for p in model.parameters()):,} parameters.")
    if config.cpu_kernels:
        swap_in_cpu_kernels(model)
    return model.to(world.device), source, config


def _against_overfitting(config: Config, source: Source) -> Config:
    if config.augment is None:
        config = replace(config, augment=may_overfit(config, source.sample_count(), "--augment"))
    if config.augment and not (config.model.dropout or config.is_typed("model.dropout")):
        return replace(config, model=replace(config.model, dropout=0.1))
    return config


def _at_size(earlier: Architecture, size: int) -> dict[str, Any]:
    """The UNet is convolutional, so it serves any size if the same levels keep their attention."""
    sides = [side * size // earlier.image_size for side in earlier.attn_resolutions]
    if size != earlier.image_size:
        say(f"All weights carry over from {earlier.image_size} to {size} px.")
    return {"model.image_size": size, "model.attn_resolutions": sides}


def _training_images(config: Config, world: World) -> Source:
    config.require_data()
    size = config.model.image_size
    if config.dataset != "CIFAR10" or config.data != data_folder(config.exp, "CIFAR10", None):
        return open_images(config.data, config.source, size)
    if world.size > 1:  # one rank downloads
        world.on_main(lambda: open_images(config.data, config.source, size, is_cifar=True).name)
    return open_images(config.data, config.source, size, is_cifar=True)


def epoch_steps(config: Config, sample_count: int | None) -> int:
    """The steps between the original's snapshots of epochs; 0 for a stream."""
    if sample_count is None:
        if config.snapshot_freq:
            warn("a stream has no epochs, so no snapshots are written. --keep-every counts steps.")
        return 0
    if sample_count < config.global_batch_size:
        warn(f"there are only {sample_count} images, so each batch repeats some.")
    return config.steps_per_epoch(sample_count)


def make_objective(process: Process, config: Config, world: World) -> SequenceObjective:
    alphas_cumprod, weights = alpha_bars(process.betas).to(world.device), None
    if config.snr_gamma:
        weights = min_snr_weights(alphas_cumprod, config.snr_gamma)
    return SequenceObjective(
        alphas_cumprod,
        config.num_consecutive_steps,
        config.lamda,
        weights,
        augment if config.augment else None,
    )


def make_average(model: Network, config: Config) -> EMA[Network]:
    """It equals the weights after the first update, and for ever if `ema` is off."""
    start = 2 if config.ema else sys.maxsize
    return EMA(model, config.ema_rate, start=start, warmup=config.ema_warmup)


def make_guide(config: Config, world: World) -> Guide:
    is_guided = config.sampling.guidance != 1
    network = new_network(config.design()).to(world.device) if is_guided else None
    return Guide(network, step=math.ceil(config.max_steps / 10))


def make_optimizer(model: nn.Module, optim: Optim, world: World) -> torch.optim.Optimizer:
    """Each kind takes only the settings that the original hands it."""
    decay = {"weight_decay": optim.weight_decay}
    adam: dict[str, Any] = {**decay, "betas": (optim.beta1, optim.beta2)}
    weights = list(model.parameters())
    if optim.optimizer == "Muon" and isinstance(model, LightUNet):
        named = model.named_parameters()
        hidden = [w for name, w in named if w.ndim > 1 and not re.search(_NOT_HIDDEN, name)]
        groups: list[dict[str, Any]] = [
            {"params": [w for w in weights if w.ndim > 1]},
            {"params": [w for w in weights if w.ndim == 1], "lr_scale": 3.0},
        ]
        return Muon(groups, hidden, size=0.6, iterations=3, lr=optim.lr, eps=optim.eps, **adam)
    if optim.optimizer == "Muon":
        hidden = [w for w in weights if w.ndim == 4 and min(w.shape[:2]) > _MAX_IMAGE_CHANNELS]
        return Muon(weights, hidden, lr=optim.lr, eps=optim.eps, **adam)
    kinds: dict[str, tuple[type[torch.optim.Optimizer], dict[str, Any]]] = {
        "Adam": (torch.optim.Adam, {**adam, "eps": optim.eps, "amsgrad": optim.amsgrad}),
        "AdamW": (torch.optim.AdamW, adam),
        "RMSProp": (torch.optim.RMSprop, decay),
        "SGD": (torch.optim.SGD, {"momentum": 0.9}),
    }
    kind, settings = kinds[optim.optimizer]
    return fast_optimizer(kind, weights, world, lr=optim.lr, **settings)
