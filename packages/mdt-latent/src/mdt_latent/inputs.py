"""What a run starts from, whatever its size, and the settings that follow from that."""

import math
import os
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from gencore import UserError
from gencore.console import muted, say, warn
from gencore.data import with_rendering
from gencore.runs import Run, split_off
from gencore.settings import sides, updated
from gencore.training import may_overfit
from mdt_latent.config import Config
from mdt_latent.data.codecs import PIXELS, PREFIX, Codec, load_codec, stored_codec
from mdt_latent.data.conditions import IMAGE, Condition
from mdt_latent.data.encode_once import cached, remembering, should_cache
from mdt_latent.data.open import NoUsualCodec, TrainingData, check_new_data, open_data
from mdt_latent.data.paired_data import for_pairs, with_pair
from mdt_latent.init_from import SIZES, adopt_settings, find_start, settings_of
from mdt_latent.migrations import upgraded_description
from mdt_latent.original.checkpoints import Checkpoint
from mdt_latent.presets import FOR_LATENTS, FOR_TRANSPARENCY, MUON_SCALES, SD_VAE, TOKENS_FOR_PAIRS
from mdt_latent.route import choose_size_and_codec, patch_and_coarsening, plan_encoding


class Inputs(NamedTuple):
    data: TrainingData
    sample_count: int | None
    """Of the data itself, which a cache may not hold in full."""
    condition: Condition
    start: Checkpoint | None
    """The model of --init-from or --load-ckpt."""


def open_inputs(run: Run[Config]) -> Inputs:
    """Opens and caches the data. What an earlier model dictates goes into `run.config`."""
    config, world = run.config, run.world
    start = find_start(run) if run.is_new else None
    if start is not None:
        config = adopt_settings(config, start)
    if run.is_new:
        run.config = for_pairs(config, world)
    choose_size_and_codec(run)
    config = run.config
    may_reshape = bool(start and config.init_from) and not config.is_typed(*SIZES)
    try:
        data = open_data(config, world, _stored_codec(run, start), may_reshape)
    except NoUsualCodec:
        if not (run.is_new and config.time_budget):
            raise
        say(f"{SD_VAE} cannot be downloaded, so the model draws pixels.")
        run.follow({"codec": PIXELS})
        data = open_data(config := run.config, world, None, may_reshape)
    run.config = config = with_rendering(config, data.rendering)
    earlier = start.description if start else run.saved_description
    earlier = upgraded_description(earlier) if earlier else {"space": {}, "condition": {}}
    if start is not None or not run.is_new:  # its weights know latents as they were scaled then
        data = replace(data, space=data.space.with_statistics_of(earlier["space"]))
    if start and config.init_from and data.space.classes and not config.is_typed("num_classes"):
        data = replace(data, transform=replace(data.transform, num_classes=len(data.space.classes)))
    if run.is_new:
        if data.codec is None and os.path.isdir(folder := data.space.codec or ""):
            data = replace(data, codec=load_codec(folder, world.device, data.in_channels))
        check_new_data(config, data)
        if config.is_typed("routes") and config.routes and config.mode in ("plain", "masked"):
            raise UserError(f"--mode {config.mode} has no routes. Leave out it or --routes.")
    if config.condition == IMAGE:
        data = with_pair(data, config, Condition(**earlier["condition"]).pair, is_new=run.is_new)
    condition = data.condition
    if condition.kind == "class" and not data.transform.num_classes:
        condition = Condition("none")
    inputs = Inputs(data, data.source.sample_count(), condition, start)
    with muted():  # settings that do not fit are refused before hours of encoding
        resolve(config, inputs)
    if (config.latent_views or 1) > 1 and not (data.has_pixels and should_cache(config, data)):
        raise UserError("--latent-views needs pictures that are cached, not latents or a stream.")
    if should_cache(config, data):
        data = remembering(run, data)
        data = cached(run, data, plan_encoding(run, data, _may_move_latents(config, inputs)))
        count = min(inputs.sample_count or 0, run.config.max_pictures or math.inf)
        return inputs._replace(data=data, sample_count=int(count))
    if config.max_pictures:
        raise UserError("--max-pictures needs a cache. Give --cache, or --source.max-samples.")
    if config.cache and run.is_new:
        warn("--cache has no effect on streams or prepared conditions, or if images are needed.")
    return inputs


def resolve(config: Config, inputs: Inputs, planned: Collection[str] = ()) -> Config:
    """Fills in the settings that are None, and the run's length. `planned` ones are a budget's."""
    data, model, on_pixels = inputs.data, config.model, inputs.data.space.codec == PIXELS
    if config.p_mean is None and not inputs.condition.pair:
        own = FOR_LATENTS if not on_pixels else FOR_TRANSPARENCY if data.space.channels == 4 else {}
        kept = [*planned, *["sigma_min", "sigma_max"] * bool(inputs.start)]
        config = config.with_untyped({key: own[key] for key in own if key not in kept})
    config = _with_length(config, inputs)
    if model.architecture == "dit":
        config = config.with_untyped({"eval.internal_guidance": 1.0})
    if inputs.condition.pair:
        config = config.with_untyped({"most_tokens": max(config.most_tokens, TOKENS_FOR_PAIRS)})
    _check_aids(config, inputs)
    values = settings_of(inputs.condition) if inputs.condition.encoder else {}
    values |= {
        "image_size": data.image_size or config.image_size,
        "channels": data.space.channels,
        "input_size": data.input_size,
        "in_channels": data.in_channels,
        "num_classes": data.transform.num_classes,
        "latent_scale": data.space.latent_scale,
    }
    patch_size, coarsening = patch_and_coarsening(config, data)
    values |= {"model.patch_size": patch_size, "model.coarsening": coarsening}
    if config.p_mean is None:
        values["p_mean"] = 0.4 if on_pixels else 0.0
    if config.noise_scale is None:  # a condition picture gives the layout, which needs most noise
        side = math.sqrt(math.prod(sides(data.input_size))) * (0.75 if inputs.condition.pair else 1)
        values["noise_scale"] = round(max(side / 32, coarsening), 2)
    if config.lr is None:
        # Muon's steps suit 1 / √width. The widest sizes also run far longer, so they take less.
        lr = 2e-3 * math.sqrt(96 / model.hidden_size * min(256 / model.hidden_size, 1))
        lr *= MUON_SCALES["conv_dit"][0] / MUON_SCALES[model.architecture][0]
        values["lr"] = lr / 5 if config.init_from else lr
    if config.augment_latents is None:
        values["augment_latents"] = _may_move_latents(config, inputs) and may_overfit(
            config, inputs.sample_count or data.source, "--augment-latents"
        )
    if config.dropout is None:
        values["dropout"] = 0.1 if config.augment else 0.0
    return updated(config, values)


def _may_move_latents(config: Config, inputs: Inputs) -> bool:
    """Not if a picture would have to move with them."""
    has_pictures = config.augment or config.repa or inputs.condition.pair
    on_latents = inputs.data.space.codec != PIXELS
    return on_latents and config.model.architecture == "conv_dit" and not has_pictures


def _check_aids(config: Config, inputs: Inputs) -> None:
    data, model, needs_images = inputs.data, config.model, config.augment or config.repa
    has_views = (config.latent_views or 1) > 1
    if (config.augment_latents or has_views) and not _may_move_latents(config, inputs):
        raise UserError(
            "--augment-latents and --latent-views need conv_dit on an autoencoder's latents, "
            "without --augment, --repa or pairs."
        )
    is_on_pixels = model.architecture == "conv_dit" and data.space.codec == PIXELS
    if (model.coarsening or 1) > 1 and not is_on_pixels:
        raise UserError("A --model.coarsening above 1 needs conv_dit and --codec pixels.")
    if model.architecture == "conv_dit":
        if any(config.token_dropping()):
            raise UserError("conv_dit's convolutions need every token. Give --mode plain.")
    elif needs_images or config.dropout or config.eval.internal_guidance != 1:
        raise UserError(
            "--augment, --dropout, --repa and an --eval.internal-guidance other than 1 need "
            "--model.architecture conv_dit, which the preset modern has."
        )
    if needs_images and not data.has_pixels:
        raise UserError(f"--augment and --repa need images, and {config.data} holds only latents.")


def _with_length(config: Config, inputs: Inputs) -> Config:
    """`epochs` sets the length, and the original's `max_epochs` only caps it."""
    config = config.with_length(inputs.sample_count)
    if config.max_epochs and inputs.sample_count is None:
        say("A stream's length is unknown, so --max-steps ends the run, not `max_epochs`.")
    elif (steps := config.most_steps(inputs.sample_count)) and steps < config.max_steps:
        say(f"`max_epochs` {config.max_epochs} ends the run at step {steps}.")
        config = replace(config, max_steps=steps)
    if inputs.start is not None and (done := inputs.start.updates) >= config.max_steps:
        raise UserError(
            f"{inputs.start.origin} has done {done} steps. Raise --max-steps above that."
        )
    return config


def _stored_codec(run: Run[Config], start: Checkpoint | None) -> Codec | None:
    if run.saved_description is not None and "codec" in run.saved_description:
        return stored_codec(run.saved_description, run.saved_part("codec"), run.world.device)
    if start and start.description and run.config.codec == start.space.codec:
        weights = split_off(start.weights, PREFIX)[1]
        return stored_codec(start.description, weights, run.world.device)
    return None
