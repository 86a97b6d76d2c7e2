"""What `-eval` reads when it is not told, and whether the model has seen it."""

import os
from dataclasses import replace

from gencore.console import warn
from gencore.data import Cache, DataOptions, Source, is_cache
from gencore.errors import UserError
from gencore.migrations import first_listing
from gencore.runs.models.saved_model import SavedModel


def recorded_options(saved: SavedModel, options: DataOptions) -> DataOptions:
    """How to read the model's training data: as training did, unless `options` say anything."""
    is_plain = options == DataOptions()
    return first_listing.for_model(options, saved.config["source"]) if is_plain else options


def evaluation_data(
    saved: SavedModel, data: str | None, options: DataOptions
) -> tuple[str | None, DataOptions]:
    """The data given, or else the training data, read as it was but whole. None is the demo.

    A cache stands for its origin, where that has other splits to offer.
    """
    if data is not None:
        return data, options
    if "data" not in saved.config:
        raise UserError("This model does not record its data. Give held-out data with --data.")
    if options == DataOptions():
        options = replace(recorded_options(saved, options), split=None, max_samples=None)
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
