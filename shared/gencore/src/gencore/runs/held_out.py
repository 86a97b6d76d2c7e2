"""What `-eval` reads when it is not told, and whether the model has seen it."""

import os
from dataclasses import replace

from gencore.console import warn
from gencore.data import Cache, DataOptions, Source, is_cache
from gencore.errors import UserError
from gencore.runs.model_files import SavedModel
from gencore.settings.schema import updated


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
        options = replace(updated(options, saved.config["source"]), split=None, max_samples=None)
    data = saved.config["data"]
    if data is not None and is_cache(data):
        cache = Cache(data)
        if cache.split and os.path.exists(cache.origin):
            return cache.origin, options
    return data, options


def check_held_out(saved: SavedModel, data: str | None, source: Source) -> bool:
    """False, with a warning, if `source` is the very data and split that trained the model."""
    trained_on = saved.config.get("data")
    if data is None or trained_on is None:
        return True
    places, split = [trained_on], saved.config["source"]["split"] or "train"
    if is_cache(trained_on):
        cache = Cache(trained_on)
        places, split = [trained_on, cache.origin], cache.split or split
    if os.path.realpath(data) not in map(os.path.realpath, places):
        return True
    if source.split is not None and not source.split.startswith(split):
        return True
    warn("this is the data that the model was trained on. Give other data with --data.")
    return False
