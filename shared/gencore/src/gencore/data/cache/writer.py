"""Turning a source into files, part by part: shared over ranks, and resumable after any stop.

A part is a range of an indexed source or a shard of a stream, whatever the number of ranks.
It is written aside and renamed; then a report marks it as done.
"""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gencore.console import progress, say
from gencore.data.cache import manifest as manifests
from gencore.data.cache.manifest import SAMPLE_LIST, Manifest
from gencore.data.formats.table_files import save_table, what_changed
from gencore.data.loader.bad_samples import BROKEN, SkipStreak, Tally, Warnings
from gencore.data.loader.collate import Batch, Chunk, to_device
from gencore.data.loader.one_pass import Pass
from gencore.data.loader.preflight import probe
from gencore.data.loader.workers import read_ahead
from gencore.data.order import derive
from gencore.data.source import Filter, Source, Transform
from gencore.errors import RunError, Stopped, UserError
from gencore.files import sync, write_text
from gencore.locks import LOCK_NAME, folder_lock
from gencore.processes.world import World
from gencore.time_limit import TimeLimit

_HALT = "halt"
_SECONDS_FOR_AN_ESTIMATE, _MOST_OF_A_BUDGET = 3, 0.9
# Part of the stored format: an unfinished folder can only be resumed with the same parts.
_PARTS_WANTED, _SMALLEST_PART, _LARGEST_PART = 64, 256, 32_768


@dataclass(frozen=True)
class Layout:
    """How a prepared folder is written."""

    manifest_name: str
    part_name: str
    """A format for the part's number, such as "shard-{:06d}.tar"."""
    open_part: Callable[[Path], AbstractContextManager[Callable[[Batch], None]]]
    """Creates a file or a folder at the path, and gives the function that adds a batch to it."""


def write_parts(
    out: Path,
    source: Source,
    transform: Transform,
    layout: Layout,
    world: World,
    *,
    recipe: dict[str, Any],
    batch_size: int,
    workers: int | None = None,
    keep: Filter | None = None,
    seed: int = 0,
    copies: int = 1,
) -> Manifest:
    """Write the parts that `out` lacks, and return its manifest. All ranks call it together.

    `recipe` names all that shapes the rows, the filter's settings included.
    """
    workers = world.workers(workers)
    job = _Job(out, layout, Pass(source, transform, keep, seed, batch_size, copies))
    manifest = world.on_main(lambda: manifests.new_manifest(source, recipe, seed, copies))
    with ExitStack() as lock:
        todo = world.on_main(lambda: job.begin(manifest, lock))
        if todo is not None:
            if endings := [*filter(None, world.gather(job.work(todo, world, workers)))]:
                status, message = min(endings)
                kinds = {kind.status: kind for kind in (RunError, UserError, Stopped)}
                raise kinds[status](message)
            world.on_main(lambda: job.finish(manifest))
    return manifests.load_manifest(job.manifest_path)


def _read_parts(
    one_pass: Pass, parts: dict[int, range], worker: int, workers: int
) -> Iterator[Chunk]:
    """Each worker reads whole parts. A chunk's cursor is its part, and whether that has ended."""
    for part in list(parts)[worker::workers]:
        for chunk in one_pass.over(np.array(parts[part])):
            yield Chunk(chunk.batch, chunk.tally, (part, False))
        yield Chunk({}, Tally(), (part, True))


def _with_progress(chunks: Iterator[Chunk], total: int, unit: str, world: World) -> Iterator[Chunk]:
    """The main rank shows how far it is with its share."""
    title = "Preparing" + f" (rank 0 of {world.size})" * (world.size > 1)
    with progress(title, total, unit) as advance:
        for chunk in chunks:
            yield chunk
            tally, (_, has_ended) = chunk.tally, chunk.cursor
            advance(has_ended if unit == "shards" else tally.usable + tally.counts.total())


def _within(limit: TimeLimit | None, chunks: Iterator[Chunk], total: int) -> Iterator[Chunk]:
    """Refuses the budget as soon as the speed shows that `total` samples would use it up."""
    began, done, first = time.perf_counter(), 0, None
    for chunk in chunks:
        yield chunk
        now, done = time.perf_counter(), done + chunk.tally.usable + chunk.tally.counts.total()
        first = first or (now, done)  # which also paid for starting
        if limit and now - first[0] > _SECONDS_FOR_AN_ESTIMATE and done > first[1]:
            seconds = now - began + (now - first[0]) / (done - first[1]) * (total - done)
            limit.require(seconds / _MOST_OF_A_BUDGET, f"encoding {total:,} samples")


@dataclass
class _OpenPart:
    aside: Path
    stack: ExitStack = field(default_factory=ExitStack)
    add: Callable[[Batch], None] | None = None
    tally: Tally = field(default_factory=Tally)
    rows: int = 0


class _Job:
    def __init__(self, out: Path, layout: Layout, one_pass: Pass) -> None:
        self.out, self.source, self.layout, self.one_pass = out, one_pass.source, layout, one_pass
        self.manifest_path = out / layout.manifest_name
        self.work_folder = out / ".unfinished"
        units = range(self.source.unit_count())
        size = min(max(-(-len(units) // _PARTS_WANTED), _SMALLEST_PART), _LARGEST_PART)
        size = size if one_pass.is_indexed else 1
        self.parts = [units[start : start + size] for start in units[::size]]

    def begin(self, manifest: Manifest, lock: ExitStack) -> list[int] | None:
        """On the main rank: claim the folder and list the parts to do; None if it is finished."""
        if self._is_finished(manifest):
            return None
        probe(self.one_pass)
        lock.enter_context(folder_lock(self.out))
        if self._is_finished(manifest):  # by the job that held the lock
            return None
        manifests.save_manifest(self.manifest_path, manifest)
        self.work_folder.mkdir(exist_ok=True)
        for path in self.work_folder.iterdir():
            if path.suffix != ".json":
                _remove(path)
        save_table(self.source, self.out / SAMPLE_LIST)
        # A shard that broke gets another chance: the network may be back.
        done = {part for part, r in self._reports().items() if BROKEN not in r["tally"]["counts"]}
        if done:
            say(f"Resuming {self.out}: {len(done):,} of {len(self.parts):,} parts done.")
        return [part for part in range(len(self.parts)) if part not in done]

    def _is_finished(self, manifest: Manifest) -> bool:
        if not os.path.exists(self.manifest_path):
            names = os.listdir(self.out) if os.path.isdir(self.out) else []
            ours = (LOCK_NAME, ".DS_Store", f".{self.layout.manifest_name}.")
            if os.path.isfile(self.out) or any(not name.startswith(ours) for name in names):
                raise UserError(f"{self.out} holds other files. Give --out a new or empty folder.")
            return False
        stored = manifests.load_manifest(self.manifest_path)
        visible = [name for name in os.listdir(self.out) if not name.startswith(".")]
        # A start that failed before its first part has nothing worth protecting.
        if stored["finished"] or self._reports() or len(visible) > 1:
            self._require_the_same(stored, manifest)
        if stored["finished"]:
            is_unchecked = manifest["source"]["content"] and not stored["source"]["content"]
            caveat = " It has no hash of the data, so an edit that kept a size would go unnoticed."
            say(f"{self.out} is already prepared.{caveat if is_unchecked else ''}")
            Warnings().name(stored["skipped"])
        return stored["finished"]

    def _require_the_same(self, stored: Manifest, wanted: Manifest) -> None:
        way_out = "Give --out another folder, or delete this one."
        if manifests.has_other_data(stored, wanted):
            raise UserError(
                f"{self.source.name} gives other samples than when {self.out} was prepared: "
                f"{what_changed(self.source)}. {self.source.way_forward or way_out}"
            )
        if changes := manifests.differences(manifests.identity(stored), manifests.identity(wanted)):
            raise UserError(
                f"{self.out} was prepared in another way: {'; '.join(changes)}. "
                "Use the same settings, give --out another folder, or delete this one."
            )

    def _reports(self) -> dict[int, dict[str, Any]]:
        paths = self.work_folder.glob("[0-9]*.json")
        return {int(path.stem): json.loads(path.read_bytes()) for path in paths}

    def work(self, todo: list[int], world: World, workers: int) -> tuple[int, str] | None:
        """Write this rank's parts. If it ends early, return the exit status and the message."""
        try:
            with torch.random.fork_rng([world.device] if world.device.type == "cuda" else []):
                self._write(todo[world.rank :: world.size], world, workers)
            return None
        except (UserError, RunError, Stopped) as error:
            ending = error.status, str(error)
        except OSError as error:
            way_out = "Fix that, then run the same command to go on."
            ending = RunError.status, f"Preparing {self.out} failed: {error}. {way_out}"
        # Ranks meet only at the end, so the others hear of it through the folder.
        with suppress(OSError):
            (self.work_folder / _HALT).touch()
        return ending

    def _write(self, parts: list[int], world: World, workers: int) -> None:
        if not self.work_folder.is_dir():
            raise UserError(f"Rank {world.rank} cannot see {self.out}. Use a shared folder.")
        warnings, streak = Warnings(), SkipStreak(self.source.name)
        ours = {part: self.parts[part] for part in parts}
        read = partial(_read_parts, self.one_pass, ours)
        total = sum(map(len, ours.values()))
        unit = "samples" if self.one_pass.is_indexed else "shards"
        open_parts: dict[int, _OpenPart] = {}
        with ExitStack() as stack:
            stack.callback(_abandon, open_parts)
            chunks = read_ahead(read, min(workers, len(parts)), world.device)
            timed = _within(self.source.time_limit, stack.enter_context(closing(chunks)), total)
            for chunk in _with_progress(timed, total, unit, world):
                number, ended = chunk.cursor
                if number not in open_parts:
                    open_parts[number] = _OpenPart(self.work_folder / f"{number}.{os.getpid()}")
                if ended:
                    self._commit(number, open_parts[number])
                    del open_parts[number]
                elif (self.work_folder / _HALT).exists():
                    raise Stopped
                else:
                    warnings.name(chunk.tally.examples)
                    streak.add_broken_shards(chunk.tally)
                    self._add(number, open_parts[number], chunk, world)

    def _add(self, number: int, part: _OpenPart, chunk: Chunk, world: World) -> None:
        part.tally.merge(chunk.tally)
        if not chunk.batch:
            return
        part.add = part.add or part.stack.enter_context(self.layout.open_part(part.aside))
        # Seeded for each batch, since the workers' parts arrive interleaved.
        torch.manual_seed(derive(self.one_pass.seed, "encode", number, part.rows))
        with torch.no_grad():
            part.add(to_device(chunk.batch, world.device))
        part.rows += len(chunk.batch["key"])

    def _commit(self, number: int, part: _OpenPart) -> None:
        part.stack.close()
        path = self.out / self.layout.part_name.format(number)
        _remove(path)
        sizes = {}
        if part.rows:
            for file in sorted(part.aside.iterdir()) if part.aside.is_dir() else [part.aside]:
                sync(file)
                sizes[file.name if part.aside.is_dir() else path.name] = file.stat().st_size
            sync(part.aside)
            path.parent.mkdir(parents=True, exist_ok=True)
            part.aside.rename(path)
            sync(path.parent)
        report = {"rows": part.rows, "bytes": sizes, "tally": vars(part.tally)}
        write_text(self.work_folder / f"{number}.json", json.dumps(report))

    def finish(self, manifest: Manifest) -> None:
        reports = sorted(self._reports().items())
        if missing := len(self.parts) - len(reports):
            raise RunError(f"{self.out} lacks {missing:,} part(s). Run the same command again.")
        tally = Tally.total(report["tally"] for _, report in reports)
        tally.require_all_shards(self.source, f"{self.out} is unfinished")
        parts = [
            {"name": self.layout.part_name.format(number), "rows": r["rows"], "bytes": r["bytes"]}
            for number, r in reports
            if r["rows"]
        ]
        if not parts:
            shutil.rmtree(self.work_folder)
            raise tally.nothing_usable(self.source.name)
        rows = sum(part["rows"] for part in parts)
        summary = {"rows": rows, "counts": dict(tally.counts), "skipped": tally.examples}
        finished = manifest | {"finished": True, **summary, "parts": parts}
        manifests.save_manifest(self.manifest_path, finished)
        shutil.rmtree(self.work_folder, ignore_errors=True)
        say(f"Wrote {rows:,} rows to {self.out}: {tally.losses() or 'nothing skipped'}.")


def _abandon(parts: dict[int, _OpenPart]) -> None:
    for part in parts.values():
        with suppress(OSError):
            part.stack.close()
        _remove(part.aside)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
