"""From settings to what a run starts from: its data, a model that fits it, and an optimizer."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from gencore import UserError
from gencore.console import say, warn
from gencore.processes import World
from gencore.runs import Run
from gencore.training import EMA, Muon, Updater, distribute, fast_optimizer, may_overfit
from mdt_latent.config import Config
from mdt_latent.data.codecs import PIXELS, PREFIX, Autoencoder, Codec, load_codec, stored_codec
from mdt_latent.data.conditions import Condition
from mdt_latent.data.encode_once import cached, should_cache
from mdt_latent.data.latent_space import LatentSpace
from mdt_latent.data.open import TrainingData, check_image_size, open_data
from mdt_latent.data.teacher import Teacher
from mdt_latent.init_from import (
    GEOMETRY,
    adopt_settings,
    carry_over,
    find_start,
    settings_of,
)
from mdt_latent.method.conv_dit import ConvDiT
from mdt_latent.method.dit import DiT
from mdt_latent.method.flow import FlowObjective
from mdt_latent.method.objective import EDMObjective
from mdt_latent.method.token_dropping import TokenDropping
from mdt_latent.original.checkpoints import Checkpoint
from mdt_latent.pipeline import Network

_ITERATIONS = 3  # the paper has 5; at these widths the other two cost more than they give
# As multiples of the learning rate: the root mean square of a matrix's update, and the rate of
# biases and embeddings. The condition's layers stay at 1: their inputs hardly vary, so AdamW's
# steps all pull one way, and larger ones drown the class.
_MUON_SCALES = {"dit": (4.0, 20.0), "conv_dit": (0.6, 5.0)}


@dataclass
class Setup:
    config: Config
    """With what was left open, or came from an earlier model, filled in."""
    data: TrainingData
    model: Network
    objective: Callable[..., dict[str, Tensor]]
    """From the network and `data.examples(batch)` to `loss` and its terms."""
    description: dict[str, Any]
    start: Checkpoint | None
    frozen: dict[str, nn.Module]
    """What checkpoints and the model file hold beside the network: a codec from a folder."""

    def distributed(self, world: World) -> nn.Module:
        decoder = [*getattr(self.model, "decoder_blocks", ())]
        mask_ratio, routes = self.config.token_dropping()
        blocks = [*self.model.blocks, *decoder]
        in_fp32 = [route.end_layer_idx + 1 for route in routes]  # where routed tokens come back
        return distribute(
            self.model,
            world,
            self.config,
            blocks=blocks,
            half_blocks=[block for index, block in enumerate(blocks) if index not in in_fp32],
            unused_parameters=bool(decoder) and not mask_ratio,  # its mask token is idle
        )

    def hand_over(self, ema: EMA[Any], updater: Updater) -> int:
        """Fill in the rest of the checkpoint that the run starts from. Returns the steps done."""
        start, self.start = self.start, None  # its tensors need not outlive this
        if start is None:
            return 0
        device = self.model.pos_embed.device
        average = {name: tensor.to(device) for name, tensor in start.average.items()}
        ema.load_state_dict({**average, "updates": start.updates})
        updater.adopt(self.model, start.optimizer_state, start.updates)
        return start.updates


def set_up(run: Run[Config], world: World) -> Setup:
    config = run.config
    start, origin = find_start(run) if run.is_new else (None, "")
    if start is not None:
        config = adopt_settings(config, start, origin)
    data = open_data(config, world, _stored_codec(run, config, start, world))
    if run.is_new and data.codec is None and os.path.isdir(data.space.codec or ""):
        data = replace(
            data, codec=load_codec(str(data.space.codec), world.device, data.in_channels)
        )
    if start is not None or not run.is_new:  # its weights know latents as they were scaled then
        earlier = run.saved_description or (start and start.description) or {"space": {}}
        data = replace(data, space=data.space.with_statistics_of(earlier["space"]))
        if config.preset == "modern" and config.init_from:  # the preset's suit only a short run
            own = vars(LatentSpace(**earlier["space"]))
            ends = {key: own[key] for key in ("sigma_min", "sigma_max") if not config.is_typed(key)}
            config, data = replace(config, **ends), replace(data, space=replace(data.space, **ends))
    if run.is_new:
        check_image_size(config, data)
    condition = data.conditioner.condition
    if condition.kind == "class" and not data.transform.num_classes:
        condition = Condition("none")
    config = replace(
        config,
        **(settings_of(condition) if condition.encoder else {}),
        image_size=data.image_size or config.image_size,
        input_size=data.input_size,
        in_channels=data.in_channels,
        num_classes=data.transform.num_classes,
        latent_scale=data.space.latent_scale,
    )
    config = _with_length(config, data.source.sample_count())
    if start is not None and start.updates >= config.max_steps:
        raise UserError(f"{origin} has done {start.updates} steps. Raise --max-steps above that.")
    config = _scaled_for_modern(config, data)

    world.seed(config.seed)
    if config.model.architecture == "conv_dit":
        config, data, dropout = _with_teaching_aids(config, data, world)
        world.seed(config.seed)
        model, objective, sizes = _conv_dit(config, data, run, dropout)
    else:
        model, objective, sizes = _dit(config, data, run, start)
    if start is not None:
        carry_over(start, model, condition, origin)
    guide = (
        f"{condition.kind} by {condition.encoder}"
        if condition.encoder
        else f"{model.num_classes} classes"
    )
    say(
        f"{sum(p.numel() for p in model.parameters()):,} parameters, {objective}; "
        f"{model.pos_embed.shape[1]} tokens, {guide}, codec {data.space.codec}."
    )
    description = data.space.describe(sizes, data.images)
    description |= {"architecture": config.model.architecture, "condition": asdict(condition)}
    frozen = {}
    stores_codec = run.saved_description is None or "codec" in run.saved_description
    if isinstance(data.codec, Autoencoder) and data.codec.is_own and stores_codec:
        description["codec"], frozen["codec"] = data.codec.description(), data.codec.network
    if should_cache(config, data):
        data = cached(run, data)
    elif config.cache and run.is_new:
        warn("--cache has no effect on streams or prepared conditions, or if images are needed.")
    return Setup(config, data, model.to(world.device), objective, description, start, frozen)


def _dit(
    config: Config, data: TrainingData, run: Run[Config], start: Checkpoint | None
) -> tuple[Network, Any, dict[str, Any]]:
    """The original's network, its objective, and the network's keywords."""
    if config.augment or config.repa or config.eval.internal_guidance != 1:
        raise UserError(
            "--augment, --repa and an --eval.internal-guidance other than 1 need "
            "--model.architecture conv_dit, which the preset modern has."
        )
    mask_ratio, routes = config.token_dropping()
    # A run's own config.yaml lists its preset's routes in every mode.
    has_own_routes = config.routes not in ((), Config.from_layers({"preset": config.preset}).routes)
    if run.is_new and has_own_routes and config.mode in ("plain", "masked"):
        raise UserError(f"--mode {config.mode} has no routes. Leave out it or --routes.")
    sizes = asdict(config.model) | _sizes_of_data(config, data)
    del sizes["architecture"]
    if run.saved_description is not None:
        sizes = run.saved_description["sizes"]
    elif not mask_ratio and (start is None or "mask_token" not in start.weights):
        sizes["decoder_depth"] = 0
    sizes = sizes | {"routes": routes}
    model = DiT(**sizes)
    if config.bold_positions:
        model.spread_positions()
    if start is not None and mask_ratio and not model.decoder_blocks:
        warn("the model has no decoder, so masked training goes on without one.")
    dropping = TokenDropping(model.pos_embed.shape[1], mask_ratio, routes)
    noise = config.p_mean, config.p_std, config.class_drop_prob, config.sigma_data
    return model, EDMObjective(dropping, *noise, config.mae_loss_coef), sizes


def _conv_dit(
    config: Config, data: TrainingData, run: Run[Config], dropout: float
) -> tuple[Network, Any, dict[str, Any]]:
    """The same for `modern`."""
    if any(config.token_dropping()):
        raise UserError("conv_dit's convolutions need every token. Give --mode plain.")
    names = ("depth", "hidden_size", "num_heads", "patch_size", "mlp_ratio")
    sizes = {key: getattr(config.model, key) for key in names}
    sizes |= _sizes_of_data(config, data)
    sizes["dropout"] = dropout
    sizes["teacher_width"] = data.teacher.width if data.teacher else 0
    if run.saved_description is not None:
        sizes = run.saved_description["sizes"]
    noise = config.p_mean, config.p_std, config.class_drop_prob, config.sigma_data
    return ConvDiT(**sizes), FlowObjective(sizes["num_classes"], *noise), sizes


def _sizes_of_data(config: Config, data: TrainingData) -> dict[str, Any]:
    width = data.conditioner.condition.width
    sizes = {key: getattr(config, key) for key in GEOMETRY}
    return sizes | ({"condition_width": width} if width else {})


def _stored_codec(
    run: Run[Config], config: Config, start: Checkpoint | None, world: World
) -> Codec | None:
    if run.saved_description is not None and "codec" in run.saved_description:
        tensors = {PREFIX + name: tensor for name, tensor in run.saved_part("codec").items()}
        return stored_codec(run.saved_description, tensors, world.device)
    if start and start.description and config.codec == start.description["space"]["codec"]:
        return stored_codec(start.description, start.weights, world.device)
    return None


def _with_teaching_aids(
    config: Config, data: TrainingData, world: World
) -> tuple[Config, TrainingData, float]:
    """Augmentation and REPA's teacher, which both work on images, and the rate of dropout."""
    if (config.augment or config.repa) and not data.has_pixels:
        raise UserError(f"--augment and --repa need images, and {config.data} holds only latents.")
    regularises = config.augment
    if regularises is None:
        # On latents, augmentation would mean running the autoencoder at every step.
        on_pixels = data.space.codec == PIXELS and data.has_pixels
        remedy = "--augment" if on_pixels else "dropout"
        regularises = may_overfit(config, data.source.sample_count(), remedy)
        config = replace(config, augment=regularises and on_pixels)
    side = data.input_size // config.model.patch_size
    teacher = Teacher(config.repa, side, world.device) if config.repa else None
    data = replace(data, augments=bool(config.augment), teacher=teacher)
    return config, data, 0.1 if regularises else 0.0


def _scaled_for_modern(config: Config, data: TrainingData) -> Config:
    """`modern`'s own values suit its smallest network, on pixels and from scratch."""
    if config.preset != "modern":
        return config
    if data.space.codec != PIXELS and not (config.init_from or config.is_typed("model.patch_size")):
        config = replace(config, model=replace(config.model, patch_size=2))
    if config.model.architecture == "dit" and not config.is_typed("eval.internal_guidance"):
        config = replace(config, eval=replace(config.eval, internal_guidance=1.0))
    if config.is_typed("lr"):
        return config
    preset = Config.from_layers({"preset": "modern"})
    lr = config.lr * preset.model.hidden_size / config.model.hidden_size
    lr *= _MUON_SCALES["conv_dit"][0] / _MUON_SCALES[config.model.architecture][0]
    return replace(config, lr=lr / 5 if config.init_from else lr)


def _with_length(config: Config, sample_count: int | None) -> Config:
    """`epochs` sets the length, and the original's `max_epochs` only caps it."""
    config = config.with_length(sample_count)
    if config.max_epochs is None:
        return config
    if sample_count is None:
        say("A stream's length is unknown, so --max-steps ends the run, not `max_epochs`.")
        return config
    steps = max(1, config.max_epochs * sample_count // config.global_batch_size)
    if steps < config.max_steps:
        say(f"`max_epochs` {config.max_epochs} ends the run at step {steps}.")
    return replace(config, max_steps=min(steps, config.max_steps))


def make_optimizer(model: Network, config: Config, world: World) -> torch.optim.Optimizer:
    settings: dict[str, Any] = {"betas": config.betas, "eps": config.eps}
    settings |= {"lr": config.lr, "weight_decay": config.weight_decay}
    if config.optimizer == "adamw":
        return fast_optimizer(torch.optim.AdamW, model.parameters(), world, **settings)
    matrices, vectors, conditioning = [], [], []
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        if not name.endswith("weight") or (
            name.startswith("y_embedder") and not model.condition_width
        ):
            vectors.append(parameter)
        elif "adaLN" in name or name.startswith(("t_embedder", "y_embedder")):
            conditioning.append(parameter)
        else:
            matrices.append(parameter)
    matrix_step, vector_rate = _MUON_SCALES[config.model.architecture]
    groups: list[dict[str, Any]] = [
        {"params": matrices},
        {"params": vectors, "lr_scale": vector_rate},
        {"params": conditioning},
    ]
    return Muon(groups, matrices, size=matrix_step, iterations=_ITERATIONS, **settings)
