"""How a command begins: with its ranks joined, and its model, data or unfinished cache at hand."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch

from gencore.commands.flags import ModelChoice, PrepareFlags
from gencore.console import warn
from gencore.data import Cache, DataOptions, Source, is_cache
from gencore.errors import UserError
from gencore.migrations import first_listing
from gencore.processes import World, open_world
from gencore.runs.models.saved_model import SavedModel
from gencore.runs.sample_lists import options_to_continue

P = TypeVar("P")
F = TypeVar("F", bound=PrepareFlags)


def load_model(args: ModelChoice, load: Callable[..., P], device: str | torch.device = "cpu") -> P:
    """Calls a package's `load`, with each flag that is named like one of its keywords."""
    parameters = inspect.signature(load).parameters.values()
    names = [one.name for one in parameters if one.kind is one.KEYWORD_ONLY]
    return load(args.model, device, **args.given(*(n for n in names if hasattr(args, n))))


@contextmanager
def opened(args: Any, load: Callable[..., P]) -> Iterator[tuple[P, World]]:
    """The pipeline of `args.model` on the device of `args`, and this process among the ranks."""
    with open_world(args.machine()) as world:
        yield load_model(args, load, world.device), world


@contextmanager
def preparing(args: F, *manifest: str) -> Iterator[tuple[F, World]]:
    """`args` with the data options that the cache in `--out` was begun with, and the ranks."""
    args = replace(args, source=options_to_continue(args.out, args.source, *manifest))
    with open_world(args) as world:
        yield args, world


def recorded_options(saved: SavedModel, options: DataOptions) -> DataOptions:
    """How to read the model's training data: as training did, unless `options` say anything."""
    if options == DataOptions():
        return first_listing.for_model(options, saved.config["source"])
    return saved.rendering.applied_to(options)


def evaluation_data(
    saved: SavedModel, data: str | None, options: DataOptions
) -> tuple[str | None, DataOptions]:
    """The data given, or else the training data, read as it was but whole. None is the demo.

    A cache stands for its origin, where that has other splits to offer.
    """
    if data is not None:
        return data, saved.rendering.applied_to(options)
    if "data" not in saved.config:
        raise UserError("This model does not record its data. Give held-out data with --data.")
    whole: dict[str, Any] = {"split": None, "max_samples": None} if options == DataOptions() else {}
    options = replace(recorded_options(saved, options), **whole)
    data = saved.config["data"]
    if data is not None and is_cache(data):
        cache = Cache(data)
        if cache.split and os.path.exists(cache.origin):
            return cache.origin, options
    return data, options


def check_held_out(
    saved: SavedModel, data: str | None, source: Source, *, every_split: bool = False
) -> bool:
    """False, with a warning, if `source` lies in the data and split that trained the model.

    With `every_split`, training reads all splits of this data unless it is told one.
    """
    trained_on = saved.config.get("data")
    if data is None or trained_on is None:
        return True
    places = [trained_on]
    split = saved.config["source"]["split"] or ("" if every_split else "train")
    if is_cache(trained_on):
        cache = Cache(trained_on)
        places, split = [trained_on, cache.origin], cache.split or split
    if not any(_lies_in(data, place) for place in places):
        return True
    is_trained_folder = source.split == os.path.basename(trained_on)
    if source.split is not None and not (is_trained_folder or source.split.startswith(split)):
        return True
    warn("this is the data that the model was trained on. Give other data with --data.")
    return False


def _lies_in(data: str, place: str) -> bool:
    inner, outer = (os.path.realpath(os.path.expanduser(path)) for path in (data, place))
    return inner == outer or (os.path.exists(inner) and inner.startswith(outer + os.sep))
