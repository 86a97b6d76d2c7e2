"""Turning a source into files, part by part: shared over ranks, and resumable after any stop.

A part is a range of an indexed source or a shard of a stream, whatever the number of ranks.
It is written aside and renamed; then a report marks it as done.
"""

import json
import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from gencore.console import say
from gencore.data.cache import manifest as manifests
from gencore.data.cache.manifest import Manifest
from gencore.data.cache.partition import PartReader, part_count, range_of
from gencore.data.cache.progress import Progress
from gencore.data.loader.bad_samples import BROKEN, SkipStreak, Tally, Warnings, nothing_usable
from gencore.data.loader.collate import Batch, Chunk, to_device
from gencore.data.loader.one_pass import Pass
from gencore.data.loader.preflight import probe
from gencore.data.loader.workers import Workers
from gencore.data.order import derive
from gencore.data.source import Filter, IndexedSource, Source, Transform
from gencore.errors import RunError, Stopped, UserError
from gencore.files import sync, write_text
from gencore.locks import LOCK_NAME, folder_lock
from gencore.processes.world import World

_WORK = ".unfinished"
_HALT = "halt"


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
    workers: int = 0,
    keep: Filter | None = None,
    seed: int = 0,
    copies: int = 1,
) -> Manifest:
    """Write the parts that `out` lacks, and return its manifest. All ranks call it together."""
    job = _Job(out, source, layout, Pass(transform, keep, batch_size, seed, copies))
    manifest = world.on_main(lambda: manifests.new_manifest(source, recipe, seed, copies))
    with ExitStack() as lock:
        todo = world.on_main(lambda: job.begin(manifest, lock))
        if todo is not None:
            ending = job.work(todo, world, workers)
            _raise_together(world.gather(ending))
            world.on_main(lambda: job.finish(manifest))
    return manifests.load_manifest(job.manifest_path)


def _raise_together(endings: list[tuple[int, str] | None]) -> None:
    if any(endings):
        status, message = min(filter(None, endings))
        kinds = {kind.status: kind for kind in (RunError, UserError, Stopped)}
        raise kinds[status](message)


@dataclass
class _OpenPart:
    aside: Path
    stack: ExitStack = field(default_factory=ExitStack)
    add: Callable[[Batch], None] | None = None
    tally: Tally = field(default_factory=Tally)
    rows: int = 0


class _Job:
    def __init__(self, out: Path, source: Source, layout: Layout, one_pass: Pass) -> None:
        self.out, self.source, self.layout, self.one_pass = out, source, layout, one_pass
        self.manifest_path = out / layout.manifest_name
        self.work_folder = out / _WORK

    def begin(self, manifest: Manifest, lock: ExitStack) -> list[int] | None:
        """On the main rank: claim the folder and list the parts to do; None if it is finished."""
        if self._is_finished(manifest):
            return None
        probe(self.source, self.one_pass.transform, self.one_pass.keep)
        lock.enter_context(folder_lock(self.out))
        if self._is_finished(manifest):  # by the job that held the lock
            return None
        manifests.save_manifest(self.manifest_path, manifest)
        self.work_folder.mkdir(exist_ok=True)
        for path in self.work_folder.iterdir():
            if path.suffix != ".json":
                _remove(path)
        # A shard that broke gets another chance: the network may be back.
        done = {part for part, r in self._reports().items() if BROKEN not in r["tally"]["counts"]}
        if done:
            say(f"Resuming {self.out}: {len(done):,} of {part_count(self.source):,} parts done.")
        return [part for part in range(part_count(self.source)) if part not in done]

    def _is_finished(self, manifest: Manifest) -> bool:
        if not os.path.exists(self.manifest_path):
            names = os.listdir(self.out) if os.path.isdir(self.out) else []
            ours = (LOCK_NAME, ".DS_Store", f".{self.layout.manifest_name}.")
            if os.path.isfile(self.out) or any(not name.startswith(ours) for name in names):
                raise UserError(f"{self.out} holds other files. Give --out a new or empty folder.")
            return False
        stored = manifests.load_manifest(self.manifest_path)
        changes = manifests.changes(stored, manifest)
        # A start that failed before its first part has nothing worth protecting.
        if changes and (stored["finished"] or self._reports() or len(self._visible()) > 1):
            raise UserError(
                f"{self.out} was prepared in another way: {'; '.join(changes)}. "
                "Use the same settings, give --out another folder, or delete this one."
            )
        if stored["finished"]:
            unchecked = "content" not in stored["source"] and manifest["source"]["content"]
            caveat = " Version 0.1 made it, so an edit that kept a file's size would go unnoticed."
            say(f"{self.out} is already prepared.{caveat if unchecked else ''}")
        return stored["finished"]

    def _visible(self) -> list[str]:
        return [name for name in os.listdir(self.out) if not name.startswith(".")]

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
        source, warnings, streak = self.source, Warnings(), SkipStreak(self.source.name)
        indexed = isinstance(source, IndexedSource)
        total = len(parts)
        if isinstance(source, IndexedSource):
            total = sum(len(range_of(source, part)) for part in parts)
        read = PartReader(source, self.one_pass, parts).read
        open_parts: dict[int, _OpenPart] = {}
        with ExitStack() as stack:
            stack.callback(_abandon, open_parts)
            chunks = Workers(read, min(workers, len(parts)), world.device)
            stack.enter_context(closing(chunks))
            unit = "samples" if indexed else "shards"
            progress = stack.enter_context(closing(Progress(total, unit, world)))
            for chunk in chunks:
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
                progress.add(chunk.tally.usable + chunk.tally.counts.total() if indexed else ended)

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
        if missing := part_count(self.source) - len(reports):
            raise RunError(f"{self.out} lacks {missing:,} part(s). Run the same command again.")
        tally = Tally.total(report["tally"] for _, report in reports)
        parts = [
            {"name": self.layout.part_name.format(number), "rows": r["rows"], "bytes": r["bytes"]}
            for number, r in reports
            if r["rows"]
        ]
        if not parts:
            shutil.rmtree(self.work_folder)
            raise nothing_usable(self.source.name, tally)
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
