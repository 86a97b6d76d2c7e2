"""Work that goes on reads its data by the list of samples that it began with."""

import itertools
import os
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gencore.data.cache.manifest import CACHE_MANIFEST, SAMPLE_LIST, load_manifest
from gencore.migrations import first_listing
from gencore.run_folder import SAMPLE_LIST_NAME
from gencore.secrets import withheld
from gencore.settings import RunConfig
from gencore.settings.data_options import DataOptions


def options_to_continue(
    out: str | Path, options: DataOptions, manifest_name: str = CACHE_MANIFEST
) -> DataOptions:
    """`options` for the cache in the folder `out`, which may have been begun."""
    folder = Path(out).expanduser()
    if not os.path.isfile(folder / manifest_name):
        return options
    options = replace(options, sample_list=folder / SAMPLE_LIST)
    return first_listing.for_cache(options, load_manifest(folder / manifest_name))


def options_of_run(
    folder: Path, options: DataOptions, state: Mapping[str, Any] | None, may_write: bool
) -> DataOptions:
    """`options` for the run in `folder`, given its checkpoint's `state` as it was stored."""
    options = options_to_continue(folder / "cache", options)
    if state is None:
        return options
    options = replace(options, sample_list=folder / SAMPLE_LIST_NAME)
    return first_listing.for_run(options, state["config"]["source"], folder, may_write)


def way_forward(config: RunConfig, folder: Path) -> str:
    """The command that trains the run's weights further on data that has changed."""
    names = (f"{os.path.normpath(folder)}-{number}" for number in itertools.count(2))
    flat = withheld(config.flat())
    unset = {key for key, value in config.as_in_preset(config.flat()).items() if value is None}
    values = {key: flat[key] for key in config.typed_keys() if key not in unset}
    values |= {"init_from": folder, "run_dir": next(n for n in names if not os.path.exists(n))}
    words = [f"{config.PACKAGE}-train"]
    for key, value in values.items():
        words += [f"--{key.replace('_', '-')}", *np.array(value, object).flat]
    return (
        "Restore the data to resume, or go on from the trained weights in a new run:\n"
        f"  {shlex.join(map(str, words))}"
    )
