"""What a run starts from: a model, its data, an optimizer and a length."""

from dataclasses import replace

from gencore import UserError
from gencore.console import say, warn
from gencore.data import Source
from gencore.processes import World
from gencore.runs import Run, load_weights
from seqaware_ddpm.config import Config
from seqaware_ddpm.ddpm import DDPM
from seqaware_ddpm.images import open_images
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
