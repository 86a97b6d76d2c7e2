"""A look at the data before training: the shape of its latents, and the range of its labels."""

from collections import Counter
from dataclasses import astuple
from typing import Any

import numpy as np

from gencore import UserError
from gencore.console import say
from gencore.data import IndexedSource, Sample, Source, scan
from gencore.processes import World
from mdt_latent.data.latent_shards import read_latent
from mdt_latent.data.transforms import LatentShape

_LATENTS, _LABELS_TO_CHECK, _LABELS_TO_COUNT = 128, 1000, 20_000
_MOST_CLASSES_GUESSED = 100_000


def usual_shape(source: Source, world: World) -> LatentShape:
    """The most common latent shape among the first 128 samples, so one bad one cannot set it."""

    def look() -> tuple[Any, ...]:
        batches = scan(source, _shape_row, batch_size=_LATENTS, limit=_LATENTS)
        shapes = Counter(shape for batch in batches for shape in batch["shape"])
        if not shapes:
            raise UserError(f"Nearly all latents in {source.name} are unusable; see above.")
        return astuple(shapes.most_common(1)[0][0])

    return LatentShape(*world.on_main(look))


def count_classes(
    source: Source, names: int, wanted: int | None, world: World, *, required: bool = False
) -> int:
    """`wanted` if the labels fit it, or as many as the data has `names` for or is seen to use."""
    if wanted == 0:
        return 0
    if not names and "label" not in source.fields:
        if wanted or required:
            raise UserError(
                f"{source.name} has no class labels. Give labelled data, name their column with "
                "--source.label-column, or train without them: --num-classes 0 or --condition none."
                + (source.inventory.way_to_unread() if source.inventory else "")
            )
        other = " It has captions: --condition caption trains on them." * (
            "caption" in source.fields
        )
        say(f"{source.name} has no class labels, so the model is unconditional.{other}")
        return 0
    if not names:
        return world.on_main(lambda: _from_labels(source, wanted))
    if wanted is not None and wanted < names:
        raise UserError(
            f"{source.name} has {names} classes, but `num_classes` is {wanted}. "
            "Raise it, or leave it out; with --init-from or on a resume, it is that model's."
        )
    return wanted or names


def _from_labels(source: Source, wanted: int | None) -> int:
    if wanted is None and not isinstance(source, IndexedSource):
        raise UserError(
            f"{source.name} is read as a stream, so its classes cannot be counted beforehand. "
            "Give --num-classes."
        )
    limit = _LABELS_TO_CHECK if wanted else _LABELS_TO_COUNT
    batches = scan(source, _label_row, batch_size=limit, limit=limit)
    labels = [pair for b in batches for pair in zip(b["label"].tolist(), b["key"], strict=True)]
    highest, key = max(labels, default=(-1, ""))
    if wanted is None:
        if highest >= _MOST_CLASSES_GUESSED:
            raise UserError(
                f"{key} has the label {highest}. Give --num-classes to say what is real."
            )
        say(
            f"Counted {highest + 1} classes in {len(labels):,} samples; --num-classes overrides it."
        )
        return highest + 1
    # One is a damaged sample, and is skipped. More would be whole classes, dropped unnoticed.
    if (beyond := sum(label >= wanted for label, _ in labels)) > 1:
        raise UserError(
            f"`num_classes` is {wanted}, but {beyond} of {len(labels):,} samples of {source.name} "
            f"have a label of {wanted} or more, up to {highest} in {key}. Labels count from 0. "
            f"Give --num-classes {highest + 1}, or mend the labels."
        )
    return wanted


def _shape_row(sample: Sample, rng: np.random.Generator) -> dict[str, Any]:
    return {"shape": LatentShape.of(read_latent(sample.members))}


def _label_row(sample: Sample, rng: np.random.Generator) -> dict[str, Any]:
    return {"label": -1 if sample.label is None else sample.label}
