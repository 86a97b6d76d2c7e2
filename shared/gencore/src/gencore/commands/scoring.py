"""The steps of `-eval` that all packages share: scores, the search for copies, and the record."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from gencore.command import to_json
from gencore.commands.recorded_data import recorded_options
from gencore.console import muted, say, warn
from gencore.data import (
    Cache,
    DataOptions,
    IndexedSource,
    Source,
    Transform,
    is_cache,
    is_held_out,
    scan,
)
from gencore.errors import UserError
from gencore.evaluation import CopySearch, ImageScorer, Means
from gencore.overwriting import claim_chosen
from gencore.picture_files import save_picture
from gencore.processes import World
from gencore.run_folder import BEST_NAME, EVALUATIONS_NAME, MODEL_NAME, is_run
from gencore.runs.models.saved_model import SavedModel, run_of
from gencore.secrets import without_secrets

FORMAT = 1
_HELD_OUT_IMAGES = 500
_MOST_OF_A_STREAM = 100_000

Opener = Callable[[str | None, DataOptions, bool], Source]
"""Takes `data`, where None is the demo, its options, and whether to open its held-out split."""


def score_images(
    batches: Iterable[tuple[Tensor, Mapping[str, Tensor]]],
    world: World,
    scorer: ImageScorer | None = None,
    search: CopySearch | None = None,
) -> dict[str, Any]:
    """The scores of all ranks' batches, each of which is images and their own scores. Collective.

    Those are averaged. `scorer` adds the distances to real images, and `search` keeps the images.
    """
    means = Means()

    def counted() -> Iterator[Tensor]:
        for images, scores in batches:
            means.add(len(images), **scores)
            yield search.add(images) if search else images

    images = counted()
    distances = scorer.score(images) if scorer else {}
    deque(images, maxlen=0)  # without a scorer, nothing has drawn them yet
    return means.total(world) | distances


def copy_scores(
    search: CopySearch,
    saved: SavedModel,
    model: str,
    open_images: Opener,
    transform: Transform,
    world: World,
) -> dict[str, float]:
    """Compares the samples with the model's training images, and saves the sheet. Collective."""
    try:
        with muted():
            training, held_out = _images(saved, open_images, transform, world)
    except UserError as error:
        warn(f"copied_share is left out, since the training images cannot be read: {error}")
        return {}
    if (found := search.compare(training, held_out)) is None:
        warn("copied_share is left out, since it needs two training images or more.")
        return {}
    if world.is_main:
        run, origin = _run_of(model), Path(model).expanduser()
        path = Path(f"{origin}.copies.png" if origin.exists() else "copies.png")
        path = run / "samples" / f"step-{saved.step:08d}-copies.png" if run else path
        try:
            claim_chosen([path], overwrite=False)
            save_picture(found.sheet, path)
            say(f"Wrote {path}: the closest samples, beside their nearest training images.")
        except (OSError, UserError):
            warn(f"the sheet of the closest samples could not be written to {path}.")
    return found.scores


def _images(
    saved: SavedModel, open_images: Opener, transform: Transform, world: World
) -> tuple[Any, Any]:
    """This rank's batches of the training images, and of the held-out ones if there are any."""
    if "data" not in saved.config:
        raise UserError("the model does not record them.")
    data, options = saved.config["data"], recorded_options(saved, DataOptions())
    if data is not None and is_cache(data):
        cache = Cache(data)
        data, options = cache.origin, replace(options, split=cache.split)
    training = open_images(data, options, False)
    whole = replace(options, split=None, max_samples=None)
    other = None
    if saved.config.get("val_data") or training.split is not None:
        with suppress(UserError):
            other = open_images(saved.config.get("val_data") or data, whole, True)
    if other and (other.name, other.split) == (training.name, training.split):
        other = None

    def batches(source: Source, limit: int | None, among: Any = None) -> Any:
        found = scan(source, transform, world, batch_size=256, limit=limit, among=among)
        return (batch["image"] for batch in found)

    if other is None and isinstance(training, IndexedSource) and saved.config.get("val_share"):
        flags = is_held_out(training, saved.config["val_share"])
        return batches(training, None, ~flags), batches(training, _HELD_OUT_IMAGES, flags)
    limit = None if isinstance(training, IndexedSource) else _MOST_OF_A_STREAM
    return batches(training, limit), () if other is None else batches(other, _HELD_OUT_IMAGES)


def record_evaluation(
    model: str, saved: SavedModel, scores: Mapping[str, Any], how: Mapping[str, Any], world: World
) -> dict[str, Any]:
    """Adds a line to the run's evaluations.jsonl, and returns the command's result.

    `how` holds all that makes two scores unlike: the sampler, its steps and guidance, the features
    and the reference. The precision and the counts among `scores` join it.
    """
    how = {**how, "precision": world.precision}
    counts = {name: value for name, value in scores.items() if name.endswith("_count")}
    if (run := _run_of(model)) and world.is_main:
        way = {**how, **counts, **saved.about(), "best": Path(model).name == BEST_NAME}
        way.pop("searched_count", None)  # it follows from the run's data
        numbers = {name: value for name, value in scores.items() if isinstance(value, float)}
        line = {"format": FORMAT, "step": way.pop("step"), "how": way, "scores": numbers}
        try:
            with (run / EVALUATIONS_NAME).open("a") as file:
                file.write(to_json(without_secrets(line)) + "\n")
        except OSError as error:
            say(f"The scores were not recorded in {run}: {error.strerror}.")
    return {**scores, **how, **counts, "model": model, **saved.about()}


def _run_of(model: str) -> Path | None:
    path = Path(os.path.expanduser(model))
    folder = path.parent if path.name in (MODEL_NAME, BEST_NAME) else run_of(path)
    return folder if is_run(folder) else None
