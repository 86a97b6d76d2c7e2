"""The throwaway run by which `--time-budget` measures steps, previews and scores."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from gencore.console import muted
from gencore.data import IndexedSource
from gencore.processes import World
from gencore.runs.checkpoints.rotation import Stateful
from gencore.runs.dry_run import DryRun
from gencore.settings import RunConfig


@dataclass
class Timing:
    """In seconds."""

    start: float = 0.0
    """From calling `train` to the end of its first step, without encoding a cache."""
    step: float = 0.0
    jobs: list[tuple[int, float]] = field(default_factory=list)
    """The interval of the previews or of a score, and how long those of that interval take."""
    done: int = 0
    """The steps that the run had taken already."""


_active: ContextVar[tuple[Timing, float, bool] | None] = ContextVar("trial", default=None)


@contextmanager
def trial(seconds: float, *, keeps_cache: bool) -> Iterator[Timing]:
    """A dry run in this block trains for about `seconds`, and fills in the timing."""
    timing = Timing(start=-time.monotonic())
    token = _active.set((timing, seconds, keeps_cache))
    try:
        yield timing
    finally:
        _active.reset(token)


def dry_run_for(home: Path, world: World) -> DryRun:
    active = _active.get()
    return _Trial(home, world, *active) if active else DryRun(home, world)


class _Trial(DryRun):
    def __init__(
        self, home: Path, world: World, timing: Timing, seconds: float, keeps_cache: bool
    ) -> None:
        super().__init__(home, world)
        self._timing, self._limit, self._keeps_cache = timing, seconds, keeps_cache
        self._marks: list[tuple[int, float]] | None = None

    @contextmanager
    def caching(
        self, source: IndexedSource, scratch: Path
    ) -> Iterator[tuple[Path, World, IndexedSource]]:
        """The real cache is written now, so that its time is known and not estimated."""
        began = time.monotonic()
        if self._keeps_cache:
            with muted(False):
                yield self._home / "cache", self._world, source
        else:
            with super().caching(source, scratch) as few:
                yield few
        self._timing.start += self._cache_seconds - (time.monotonic() - began)

    def timing(self, steps: range) -> Iterator[int]:
        self._timing.done = steps.start - 1
        self._timing.start += time.monotonic()
        for step in steps[:-1] or steps:
            yield from self._timed(step)
            timed = self._seconds[1:]
            if self._world.any(len(timed) >= 3 and sum(timed) > self._limit):
                break
        # Allocators and caches settle during the first steps.
        self._timing.step = fmean(self._seconds[1 + len(timed) // 5 :] or self._seconds)
        self._timing.start += self._seconds[0] - self._timing.step

        self._marks = []  # one more step, at which every job is due
        yield from self._timed(step + 1)
        ends = [moment for _, moment in self._marks[1:]] + [time.monotonic()]
        jobs: dict[int, float] = {}
        for (every, began), end in zip(self._marks, ends, strict=False):
            jobs[every] = jobs.get(every, 0) + end - began
        self._timing.jobs = list(jobs.items())

    def is_due(self, every: int) -> bool:
        if self._marks is not None and every > 0:
            self._marks.append((every, time.monotonic()))
        return self._marks is not None and every > 0

    def summarise(
        self, config: RunConfig, parts: Mapping[str, Stateful], export: Mapping[str, str], done: int
    ) -> None:
        """The plan is printed instead."""
