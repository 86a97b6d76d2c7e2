"""What a run starts from: its data, its length, its networks and their optimizers."""

from dataclasses import fields, replace
from typing import Any

import torch
from torch import nn

from gencore import UserError
from gencore.console import say, warn
from gencore.layers import swap_in_cpu_kernels
from gencore.processes import World
from gencore.runs import Run, SavedModel, load_weights
from gencore.settings import to_plain
from gencore.training import Muon, Updater, fast_optimizer, may_overfit
from vqvae_hpu.config import Config, ModelConfig
from vqvae_hpu.data.open import Dataset, open_dataset
from vqvae_hpu.method.init import as_identity, initialise
from vqvae_hpu.method.lr_schedule import in_steps
from vqvae_hpu.original.checkpoints import DISCRIMINATOR
from vqvae_hpu.pipeline import AS_IN_VAR, read_tokenizer, with_scales
from vqvae_hpu.vqgan import VQGAN

_LOSS_SETTINGS = (
    *("disc_weight", "disc_factor", "disc_loss", "disc_ndf", "disc_num_layers"),
    *("perceptual_weight", "perceptual_net", "pixel_loss", "pixel_weight"),
)
_MOST_CHANNELS_OF_DATA = 8  # a convolution to or from pixels or codes is no hidden one


def model_and_data(run: Run[Config], world: World) -> tuple[VQGAN, Dataset, Config]:
    """Also returns the settings, with what follows from the data or `init_from` filled in."""
    config, start = run.config, None
    config.require_data()
    if config.init_from and run.is_new:
        config, start = _shaped_by_start(config, config.init_from)
    dataset = open_data(config, config.data)
    config = replace(config, epochs=config.epochs or config.num_epochs).with_length(
        dataset.source.sample_count()
    )
    if config.augment is None:
        count = dataset.source.sample_count()
        config = replace(config, augment=may_overfit(config, count, "--augment"))
    if config.save_each_epoch:
        config = replace(config, save_every=steps_per_epoch(dataset, config))

    world.seed(config.seed)
    gan = VQGAN(
        {**describe(config), "beta": config.beta, "entropy_weight": config.entropy_weight},
        disc_start=in_steps(config.disc_start, config.max_steps),
        codebook_weight=config.kl_weight if config.continuous else config.codebook_weight,
        **{name: getattr(config, name) for name in _LOSS_SETTINGS},
    )
    initialise(gan.vqvae, config.code_std, identity=config.identity_init)
    if start is not None:
        _take_weights(gan, start, str(config.init_from))
    if config.cpu_kernels and config.model.light:
        swap_in_cpu_kernels(gan.vqvae.encoder)
        swap_in_cpu_kernels(gan.vqvae.decoder)
    say(f"{sum(p.numel() for p in gan.vqvae.parameters()):,} parameters in the tokenizer.")
    return gan.to(world.device), dataset, config


def open_data(config: Config, data: str | None, *, held_out: bool = False) -> Dataset:
    """`data` is the training data or, in a layout of its own, `val_data`."""
    assert config.image_size is not None
    options = replace(config.source, split=None, max_samples=None) if held_out else config.source
    options = options if data == config.data else replace(options, table=None)
    layout = {"dataset_name": config.dataset_name, "annotations": config.annotations}
    given: dict[str, Any] = layout if data == config.data else {}
    masks = config.mask_mode != "none"
    return open_dataset(data, options, config.image_size, masks=masks, held_out=held_out, **given)


def steps_per_epoch(dataset: Dataset, config: Config) -> int:
    if dataset.source.sample_count() is None:
        raise UserError(
            f"{dataset.source.name} is read as a stream, whose epochs have no known length. "
            "Count in steps: --max-steps N --save-every N --val-interval 0."
        )
    return config.steps_per_epoch(dataset.source.sample_count())


def describe(config: Config) -> dict[str, Any]:
    """The arguments that rebuild the tokenizer."""
    shape = to_plain(config.model) | {"continuous": config.continuous}
    shape = {key: value for key, value in shape.items() if AS_IN_VAR.get(key) != value}
    return shape | {"mask_mode": config.mask_mode, "v_patch_nums": to_plain(config.v_patch_nums)}


def make_updater(net: nn.Module, config: Config, world: World) -> Updater:
    return Updater.configured(net, _optimizer(net, config, world), world, config)


def _optimizer(net: nn.Module, config: Config, world: World) -> torch.optim.Optimizer:
    settings: dict[str, Any] = {"betas": config.betas, "eps": config.eps}
    if config.optimizer == "sgd":
        settings = {"momentum": config.betas[0]}
    settings["weight_decay"] = config.weight_decay
    if config.optimizer == "muon":
        weights = [w for w in net.parameters() if w.requires_grad]
        hidden = [w for w in weights if w.ndim == 4 and min(w.shape[:2]) > _MOST_CHANNELS_OF_DATA]
        return Muon(weights, hidden, iterations=3, **settings)
    kind = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}
    return fast_optimizer(kind[config.optimizer], net.parameters(), world, **settings)


def _shaped_by_start(config: Config, origin: str) -> tuple[Config, SavedModel]:
    start = with_scales(read_tokenizer(origin), origin, config.image_size, config.v_patch_nums)
    shape = AS_IN_VAR | start.description
    # The original's files cannot tell these two, so the settings must.
    unknown = () if start.config else ("using_znorm", "quant_resi")
    sizes = {f.name: shape[f.name] for f in fields(ModelConfig) if f.name not in unknown}
    config = config.adopt({"model": sizes, "continuous": shape["continuous"]}, origin)
    config = config.fitted(tuple(shape["v_patch_nums"]), shape["mask_mode"])
    for key in filter(config.is_typed, ("code_std", "identity_init")):
        warn(f"`{key}` has no effect with --init-from.")  # a run's config.yaml names it too
    say(f"Starting from {origin}, with its sizes, at {config.image_size} px.")
    return config, start


def _take_weights(gan: VQGAN, start: SavedModel, origin: str) -> None:
    """Another mask mode drops what it does not use, and starts what it adds from the rest."""
    wanted, saved = gan.vqvae.state_dict(), start.tensors
    weights = {k: v for k, v in saved.items() if not k.startswith(DISCRIMINATOR)}
    if gan.vqvae.mask_mode != start.description["mask_mode"]:
        say(f"Changing mask_mode from {start.description['mask_mode']} to {gan.vqvae.mask_mode}.")
        added = {f"mask_{k}": v for k, v in weights.items() if k.startswith("quantize.")}
        if gan.vqvae.mask_mode == "filtered":
            added |= as_identity(gan.vqvae.filter).state_dict(prefix="filter.")
        weights = {k: v for k, v in (added | weights).items() if k in wanted}
    load_weights(gan.vqvae, weights, origin)

    theirs = {
        k.removeprefix(DISCRIMINATOR): v for k, v in saved.items() if k.startswith(DISCRIMINATOR)
    }
    try:
        load_weights(gan.discriminator, theirs, origin)
    except UserError:
        say(f"{origin} has no discriminator of this size, so a new one is trained.")
