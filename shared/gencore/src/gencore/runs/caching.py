"""Where a run's encoded data goes: into its own folder, or into the cache that all runs share."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from gencore.console import say
from gencore.data import IndexedSource, Subset, Transform, cache_folder
from gencore.data.cache.manifest import PREPARED, content_digest, is_cache, is_finished_cache
from gencore.data.formats.file_lists import digest
from gencore.data.formats.table_files import what_changed
from gencore.data.held_out import flags
from gencore.data.order import fair_order, name_hash, spread
from gencore.errors import UserError
from gencore.locks import folder_lock
from gencore.processes import World
from gencore.runs.run import Run
from gencore.runs.validation import held_out_share
from gencore.settings.schema import to_plain

_SAMPLES_OF_A_DRY_CACHE, _SAMPLES_IF_COSTLY = 64, 8


@contextmanager
def caching(
    run: Run[Any],
    source: IndexedSource,
    *,
    most: tuple[int, Transform] | None = None,
    shared_as: object = None,
    seconds: float | None = None,
) -> Iterator[tuple[Path, World, IndexedSource]]:
    """The cache's folder, the ranks that write it, and the samples that they are to encode.

    Those are all, or the `most` that pay with some of the held-out share, which needs a transform.
    With `shared_as`, which must hold all else that decides a row, other runs may use the cache too.
    A dry run encodes only a few samples, and estimates the time for all unless `seconds` is given.
    """
    run.take_source(source, most and most[0])
    chosen = _chosen(run, source, *most) if most else None
    part = source if chosen is None else Subset(source, chosen)
    folder, part.way_forward = run.home / "cache", source.way_forward
    if shared_as is not None and not is_cache(folder):
        folder = _shared_folder(run, source, part, [most and most[0], shared_as]) or folder
    if run.config.dry_run and not is_finished_cache(folder):
        count = min(len(part), _SAMPLES_IF_COSTLY if seconds else _SAMPLES_OF_A_DRY_CACHE)
        say(f"A dry run encodes only {count} samples, into a temporary folder.")
        start, times, folder = time.perf_counter(), len(part) / count, run.folder / "cache"
        yield folder, run.world.alone(), Subset(part, spread(len(part), count))
        run.cache_seconds = seconds or times * (time.perf_counter() - start) / run.world.size
        run.cache_bytes = times * sum(path.stat().st_size for path in folder.glob("part-*/*"))
        return
    with ExitStack() as lock:
        if folder.parent != run.home:
            run.world.on_main(lambda: _wait_for_others(folder, lock))
        part.time_limit = run.time_limit() if seconds is None else None
        yield folder, run.world, part


def held_out_count(count: int) -> int:
    """How many held-out pictures are worth encoding beside so many for training."""
    return max(count // 20, 32)


def _chosen(run: Run[Any], source: IndexedSource, count: int, transform: Transform) -> np.ndarray:
    keys = [] if run.config.val_share == 0 else held_out_share(run, source, transform).measured
    measured = np.flatnonzero(flags(source, sorted(keys, key=name_hash)[: held_out_count(count)]))
    return np.union1d(run.world.on_main(lambda: fair_order(source)[:count].tolist()), measured)


def _shared_folder(
    run: Run[Any], source: IndexedSource, part: IndexedSource, shaping: object
) -> Path | None:
    """None where it cannot be written, or where not every rank sees it."""
    content = run.world.on_main(lambda: digest([source.fingerprint, content_digest(part)]))
    if run.remembered("cached", lambda: content) != content:
        raise UserError(
            f"{source.name} gives other samples than when this run began: "
            f"{what_changed(source)}. {source.way_forward}"
        )

    def make() -> str:
        options = to_plain(run.config.source) | {"sample_list": None}
        name = digest([content, source.split, repr([options, shaping])])
        with suppress(OSError):
            (folder := cache_folder().absolute() / PREPARED / name).mkdir(0o700, True, True)
            (folder / ".used").touch()
            return str(folder)
        return ""

    folder = run.world.on_main(make)
    return Path(folder, "rows") if all(run.world.gather(os.path.isdir(folder))) else None


def _wait_for_others(folder: Path, lock: ExitStack) -> None:
    """Runs that start together, as in a sweep, leave the encoding to the first."""
    try:
        lock.enter_context(folder_lock(folder.parent))
    except UserError:
        say("Waiting for another run, which encodes the same data.")
        lock.enter_context(folder_lock(folder.parent, patience=math.inf))
