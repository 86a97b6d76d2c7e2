"""Rehearsals of a run, in which the time budget finds what fits in memory and what it costs."""

import gc
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import torch

from gencore.command import is_out_of_memory
from gencore.console import muted
from gencore.processes.devices import leaving_room
from gencore.runs.dry_run import seconds_of, time_steps
from gencore.runs.job import Job
from gencore.runs.resuming import for_ranks
from gencore.runs.run import Run
from gencore.settings import RunConfig


class HasJobs(Protocol):
    @property
    def jobs(self) -> Sequence[Job]: ...


S = TypeVar("S", bound=HasJobs)


@dataclass(frozen=True)
class Timing:
    """In seconds, and the same on all ranks."""

    settings: Mapping[str, Any]
    start: float
    """From setting up to the end of a first step, less a usual step."""
    step: float


class Trial(ExitStack, Generic[S]):
    """Holds the latest rehearsal, as `run`. Every rank calls it alike."""

    def __init__(
        self, run: Run[Any], set_up: Callable[[Run[Any]], S], take_step: Callable[[S, int], None]
    ) -> None:
        super().__init__()
        self.run = self._real = run
        self.latest: Timing | None = None
        self._set_up, self._take_step, self._is_first = set_up, take_step, True
        self._setup: S | None = None

    def config_with(self, settings: Mapping[str, Any]) -> RunConfig:
        config = self._real.config.with_untyped(settings)
        return for_ranks(config, self._real.world.size) if self._real.is_new else config

    def time(self, settings: Mapping[str, Any], *, may_compile: bool = False) -> Timing:
        config = self.config_with(settings)
        config = replace(config, compile=config.compile and may_compile)
        enough = min(config.budget_seconds() / 300, 10)
        start = self._begin(config, alone=False)
        first, step = self._steps(lambda count, took: count >= 2 and took > enough)
        # Much of a first start is imports, which the run will not pay for again.
        start = (start + max(first - step, 0)) / (2 if self._is_first else 1)
        self.latest = Timing(settings, *self._real.world.gather([start, step])[0])
        self._is_first = False
        return self.latest

    def fit(self, settings: Mapping[str, Any]) -> Timing | None:
        """Timed with the largest device batch that memory holds, if it holds any."""
        config, world = self.config_with(settings), self._real.world
        share = config.global_batch_size // world.size
        for number, batch in enumerate(self._device_batches(config, share)):
            tried = {**settings, "device_batch_size": batch} if number else settings
            if world.size == 1:
                if self._fits(partial(self.time, tried)):
                    return self.latest
            # A rank that ran out of memory would leave the others waiting, so each tries alone.
            elif not world.any(not self._fits(partial(self._try_alone, config, batch, share))):
                return self.time(tried)
        return None

    def steps_left(self, timing: Timing) -> float:
        return (self._real.seconds_left() - self._real.cache_seconds - timing.start) / timing.step

    def jobs(self) -> list[tuple[Job, float]]:
        """Each with its cost in steps."""
        assert self._setup is not None and self.latest is not None
        jobs, costs = self._setup.jobs, []
        for job in jobs:
            seconds = job.seconds
            if job.every and not (job.seconds or job.steps):
                with muted(), self.run.stop.cutting_short():
                    seconds = seconds_of(job.do, [self.run.config.max_steps], self.run)
            costs.append(job.steps + seconds / self.latest.step if job.every else 0)
        return list(zip(jobs, self._real.world.gather(costs)[0], strict=True))

    def _device_batches(self, config: RunConfig, share: int) -> Iterator[int]:
        """From the largest. Each divides a rank's `share`, and is at most half of the last."""
        most = config.device_batch_size or share
        is_free = self._real.is_new and not config.is_typed("device_batch_size")
        for batch in range(share, 0, -1):
            if batch <= most and share % batch == 0:
                yield batch
                most = batch // 2 if is_free else 0

    def _fits(self, attempt: Callable[[], object]) -> bool:
        self._end()
        try:
            with leaving_room(self._real.world.device):
                attempt()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def _try_alone(self, config: RunConfig, batch: int, share: int) -> None:
        """From the second micro-batch on gradients take memory, and later the optimizer too."""
        config = replace(config, global_batch_size=min(2 * batch, share), device_batch_size=batch)
        self._begin(replace(config, compile=False), alone=True)
        self._steps(lambda count, _took: count >= 1)

    def _begin(self, config: RunConfig, alone: bool) -> float:
        """Returns the seconds that setting up took."""
        self._end()
        if config.compile:  # or the run would inherit graphs that a resumed run does not have
            self.callback(torch.compiler.reset)
        with muted():
            self.run = self.enter_context(self._real.rehearsal(config, alone=alone))
            began = time.perf_counter()
            self._setup = self._set_up(self.run)
        self._real.source = self._real.source or self.run.source
        return time.perf_counter() - began

    def _steps(self, is_enough: Callable[[int, float], bool]) -> tuple[float, float]:
        assert self._setup is not None
        with muted():
            return time_steps(self.run, partial(self._take_step, self._setup), is_enough)

    def _end(self) -> None:
        if self.run is not self._real:
            self.close()
            self.run, self._setup, self.latest = self._real, None, None
            if self._real.world.kind != "cpu":  # a model and its jobs refer to each other
                gc.collect()
