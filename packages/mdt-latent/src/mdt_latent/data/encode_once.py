"""Running the codec and the condition's encoder once: for a run's cache, and for `-prepare`."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from gencore.data import EveryCaption, IndexedSource, Rendering, Transform, write_cache
from gencore.runs import Run
from mdt_latent.config import Config
from mdt_latent.data.codecs import PIXELS
from mdt_latent.data.conditions import CAPTION, VECTORS
from mdt_latent.data.latent_shards import CACHED, Batch
from mdt_latent.data.open import TrainingData
from mdt_latent.data.pairs import PARTNER

# So few are seen many times, and decoding a photograph takes longer than a small model's step.
_FEW_IMAGES = 20_000


def encoding(data: TrainingData) -> tuple[Transform, Callable[[Batch], Batch]]:
    """A transform for the samples, and the function from its batches to the columns to store."""
    conditioner = data.conditioner
    every = None
    if conditioner.condition.kind == CAPTION:
        every = EveryCaption.fitting(data.source, data.transform)

    def encode(batch: Batch) -> Batch:
        columns: dict[str, Any] = {CACHED: data.stored(batch)}
        if conditioner.condition.encoder is None:
            return columns | {name: batch[name] for name in ("label", PARTNER) if name in batch}
        captions, count = [[caption] for caption in batch["caption"]], len(batch["key"])
        if every:
            captions, each = every.unpack(batch)
            batch = {"caption": each}
        with data.world.autocast():
            vectors = conditioner(batch)
        assert vectors is not None
        return columns | {VECTORS: vectors.unflatten(0, (count, -1)).half(), "captions": captions}

    return every or data.transform, encode


def picture_recipe(data: TrainingData) -> dict[str, Any]:
    """What stored latents do not tell of their pictures, where it is not the usual."""
    recipe: dict[str, Any] = {}
    if data.space.image_size:
        recipe["image_size"] = data.space.image_size
    if data.space.channels != 3:
        recipe["image_channels"] = data.space.channels
    if replace(data.rendering, plain_images=False) != Rendering():
        recipe["rendering"] = asdict(data.rendering)
    return recipe


def should_cache(config: Config, data: TrainingData) -> bool:
    needs_images = (config.augment or config.repa) and data.space.codec != PIXELS
    if needs_images or not isinstance(data.source, IndexedSource) or VECTORS in data.source.fields:
        return False
    if config.cache is not None:
        return config.cache
    pays = data.space.codec != PIXELS or len(data.source) <= _FEW_IMAGES
    holds_images = config.cache_images and "image" in data.source.fields
    return bool(data.conditioner.condition.encoder) or (holds_images and pays)


def cached(run: Run[Config], data: TrainingData) -> TrainingData:
    """The same data, read from the run's cache."""
    assert isinstance(data.source, IndexedSource)
    recipe: dict[str, Any] = {
        "package": Config.PACKAGE,
        **data.conditioner.recipe,
    }
    recipe |= {"codec": data.codec and data.codec.fingerprint, "side": data.input_size}
    recipe |= picture_recipe(data)
    recipe |= {"num_classes": data.transform.num_classes}
    options: dict[str, Any] = {"recipe": recipe, "batch_size": 32, "workers": run.config.workers}
    transform, encode = encoding(data)
    with run.caching(data.source) as (folder, ranks, part):
        cache = write_cache(folder, part, transform, encode, ranks, **options)
    return replace(data, source=cache)
