"""Running the codec and the condition's encoder once: for a run's cache, and for `-prepare`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from gencore.data import (
    EveryCaption,
    IndexedSource,
    Remembered,
    Transform,
    encoder_state,
    picture_recipe,
    write_cache,
)
from gencore.processes import cpu_gains_by_bf16
from gencore.runs import Run, caching
from mdt_latent.config import Config
from mdt_latent.data.codecs import PIXELS, Autoencoder
from mdt_latent.data.conditions import CAPTION, VECTORS
from mdt_latent.data.latent_shards import CACHED, Batch
from mdt_latent.data.open import TrainingData
from mdt_latent.data.pairs import PARTNER
from mdt_latent.data.views import VIEWS, view

# So few are seen many times, and decoding a photograph takes longer than a small model's step.
_FEW_IMAGES = 20_000


def encoding(
    data: TrainingData, embed: Callable[[Any], Any] | None = None, views: Sequence[int] = ()
) -> tuple[Transform, Callable[[Batch], Batch]]:
    """A transform for the samples, and the function from its batches to the columns to store.

    `embed` stands for the condition's image encoder.
    """
    conditioner = data.conditioner
    every = None
    if conditioner.condition.kind == CAPTION:
        every = EveryCaption.fitting(data.source, data.transform)

    def encode(batch: Batch) -> Batch:
        columns: dict[str, Any] = {CACHED: data.stored(batch)}
        if views:
            others = [
                data.stored({"image": view(batch["image"], number)}) if number else columns[CACHED]
                for number in views
            ]
            columns[VIEWS] = torch.stack(others, dim=1)
        if conditioner.condition.encoder is None:
            return columns | {name: batch[name] for name in ("label", PARTNER) if name in batch}
        captions, count = [[caption] for caption in batch["caption"]], len(batch["key"])
        if every:
            captions, each = every.unpack(batch)
            batch = {"caption": each}
        with data.world.autocast():
            if embed and "encoder_image" in batch:
                vectors = embed(batch["encoder_image"])
            else:
                vectors = conditioner(batch)
        assert vectors is not None
        return columns | {VECTORS: vectors.unflatten(0, (count, -1)).half(), "captions": captions}

    return every or data.transform, encode


def recipe_of_pictures(data: TrainingData) -> dict[str, Any]:
    """What stored latents do not tell of their pictures, where it is not the usual."""
    padded = {"image_size": data.space.image_size} if data.space.image_size else {}
    return padded | picture_recipe(data.rendering, data.space.channels)


def should_cache(config: Config, data: TrainingData) -> bool:
    needs_images = (config.augment or config.repa) and data.space.codec != PIXELS
    if needs_images or not isinstance(data.source, IndexedSource) or VECTORS in data.source.fields:
        return False
    if config.cache is not None:
        return config.cache
    pays = data.space.codec != PIXELS or len(data.source) <= _FEW_IMAGES
    holds_images = config.cache_images and "image" in data.source.fields
    return bool(data.condition.encoder) or (holds_images and pays)


def remembering(run: Run[Config], data: TrainingData) -> TrainingData:
    """The same data, of which the codec encodes only what no run has given it before."""
    config, codec, world = run.config, data.codec, run.world
    if not isinstance(codec, Autoencoder):
        return data
    precision = config.codec_precision or world.precision
    if config.cache_images and config.cpu_kernels and world.kind == "cpu":
        if config.codec_precision is None and config.precision == "auto":
            precision = "bf16" if world.on_main(cpu_gains_by_bf16) else "fp32"
        codec.tune(bf16=precision == "bf16")
    run.config = config.with_untyped({"codec_precision": precision})
    encode = replace(world, precision=precision).autocast()(codec.encode)
    return replace(data, remembered=Remembered(encode, codec.fingerprint, world.kind, precision))


def cached(run: Run[Config], data: TrainingData, seconds: float | None) -> TrainingData:
    """The same data, read from a cache. `seconds` is the time of encoding it, if that is known."""
    assert isinstance(data.source, IndexedSource)
    recipe: dict[str, Any] = {
        "package": Config.PACKAGE,
        **data.conditioner.recipe,
    }
    recipe |= {"codec": data.codec and data.codec.fingerprint, "side": data.input_size}
    recipe |= recipe_of_pictures(data)
    recipe |= {"num_classes": data.transform.num_classes}
    most = (count, data.transform) if (count := run.config.max_pictures) else None
    recipe |= {"pictures": count} if count else {}
    recipe |= {"views": views} if (views := run.config.latent_views or 1) > 1 else {}
    options: dict[str, Any] = {"recipe": recipe, "batch_size": 32, "workers": run.config.workers}
    conditioner, encoder = data.conditioner, data.condition.encoder
    state = encoder_state(encoder, data.world) if encoder else []
    embed = Remembered(conditioner.of_images, repr(conditioner.condition), *state)
    # A dry run's rows are thrown away, so the plain view can stand in for the others.
    further = [0 if run.config.dry_run else number for number in range(1, views)]
    transform, encode = encoding(data, embed, further)
    shaping = recipe, repr(transform), run.config.codec_precision, state
    with caching(run, data.source, most=most, shared_as=shaping, seconds=seconds) as place:
        folder, ranks, part = place
        cache = write_cache(folder, part, transform, encode, ranks, **options)
    return replace(data, source=cache)
