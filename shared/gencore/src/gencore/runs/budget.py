"""`--time-budget`: time some throwaway steps, then plan as many as the time allows."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from gencore.command import is_out_of_memory
from gencore.console import muted, say
from gencore.runs.dry_run import bytes_of, seconds_of, time_steps
from gencore.runs.job import Job
from gencore.runs.pace import length_that_fits
from gencore.runs.run import Run
from gencore.settings import RunConfig, flatten
from gencore.training.augmentation import MANY_EPOCHS


class HasJobs(Protocol):
    @property
    def jobs(self) -> Sequence[Job]: ...


S = TypeVar("S", bound=HasJobs)

# The most of the time that each may take.
_PREVIEW_SHARE, _VALIDATION_SHARE, _SAVING_SHARE = 0.025, 0.015, 0.005
_PREVIEWS, _FEWEST_STEPS = 4, 10
# A size that needs more passes over the data than this has memorised it before it is better.
_MOST_EPOCHS_FOR_A_SIZE = 500
# Training waits for a checkpoint's copy in memory, and at its end for the disk too.
_COPIED_BYTES_PER_S, _WRITTEN_BYTES_PER_S, _REPORT_SECONDS = 2e9, 2e8, 0.5


def plan_budget(
    run: Run[Any], set_up: Callable[[Run[Any]], S], take_step: Callable[[S, int], None]
) -> None:
    """With `--time-budget`, make `run.config` a run that fills the time. Call on every rank.

    `set_up(run)` builds a model from `run.config` and calls `run.resume`. It is called on a
    rehearsal of the run for each size that is timed.
    """
    if run.config.time_budget is None:
        return
    if not run.is_planned:
        say(f"Timing some steps, to plan for {run.config.time_budget}.")
        with _Trial(run, set_up, take_step) as trial:
            size, reason = _choose_size(run, trial)
            settings, costs = _plan(run, trial, size)
        run.follow(settings, **costs)
        if reason:
            say(f"A larger model {reason}.")
    if run.is_new:
        say(f"Plan for {run.config.time_budget}: {run.plan}.")


class _Trial(ExitStack, Generic[S]):
    """The latest rehearsal of a run. Its measures are seconds, and the same on all ranks."""

    def __init__(
        self, run: Run[Any], set_up: Callable[[Run[Any]], S], take_step: Callable[[S, int], None]
    ) -> None:
        super().__init__()
        self._run, self._set_up, self._take_step = run, set_up, take_step
        self._is_first = True

    def time(self, settings: Mapping[str, Any]) -> None:
        run = self._run
        self.close()
        self.settings, self._setup, self.run = settings, None, run  # frees the last model
        enough = min(run.config.budget_seconds() / 300, 10)
        with muted():
            self.run = self.enter_context(run.rehearsal(run.config.with_untyped(settings)))
            began = time.perf_counter()
            self._setup = self._set_up(self.run)
            start = time.perf_counter() - began
            take_step = partial(self._take_step, self._setup)
            first, step = time_steps(self.run, take_step, lambda n, took: n >= 2 and took > enough)
        # Much of a first start is imports, which the run will not pay for again.
        start = (start + max(first - step, 0)) / (2 if self._is_first else 1)
        self.start, self.step = run.world.gather([start, step])[0]
        self._is_first = False

    def steps_left(self) -> float:
        return (self._run.seconds_left() - self._run.cache_seconds - self.start) / self.step

    def jobs(self) -> list[tuple[Job, float]]:
        """Each with its cost in steps."""
        assert self._setup is not None
        jobs, costs = self._setup.jobs, []
        for job in jobs:
            seconds = job.seconds
            if job.every and not (job.seconds or job.steps):
                with muted():
                    seconds = seconds_of(job.do, self.run.config.max_steps, self.run)
            costs.append(job.steps + seconds / self.step if job.every else 0)
        return list(zip(jobs, self._run.world.gather(costs)[0], strict=True))


def _choose_size(run: Run[Any], trial: _Trial[Any]) -> tuple[Mapping[str, Any], str]:
    """The largest size that has the pictures and the steps that it needs, and why not the next."""
    config = run.config
    size: Mapping[str, Any] = {}
    trial.time(size)
    is_free = run.is_new and not (config.init_from or config.is_typed(*config.SIZES))
    for larger, least_steps in config.LADDER if config.choose_size and is_free else ():
        samples = least_steps * config.with_untyped(larger).global_batch_size
        if trial.run.sample_count(needed := samples // _MOST_EPOCHS_FOR_A_SIZE) < needed:
            return size, f"needs {needed:,} training samples, or it memorises them"
        too_slow = f"is better only after {least_steps:,} steps, for which the time is too short"
        if trial.steps_left() < 1.5 * least_steps:  # a larger size is slower than that
            return size, too_slow
        try:
            trial.time(larger)
        except RuntimeError as error:
            if not is_out_of_memory(error) or run.world.size > 1:  # others would wait for ever
                raise
            return size, "does not fit in memory"
        if trial.steps_left() < least_steps:
            return size, too_slow
        size = larger
    return size, ""


def _plan(
    run: Run[Any], trial: _Trial[Any], size: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings for a run of this size, and its costs."""
    config = run.config.with_untyped(size)
    if trial.settings is not size:
        trial.time(size)
    # What a trainer does against overfitting depends on the length, and changes a step's cost.
    done = trial.run.done
    lengths = sorted([trial.run.config.max_steps, done + max(int(trial.steps_left()), 1)])
    fewer, more = (length * config.global_batch_size / MANY_EPOCHS for length in lengths)
    if run.is_new and fewer <= trial.run.sample_count(more) < more:
        trial.time({**size, "max_steps": done + max(int(trial.steps_left()), 1)})

    jobs, state = trial.jobs(), sum(map(bytes_of, trial.run.parts.values()))
    closing = (_REPORT_SECONDS + state / _WRITTEN_BYTES_PER_S) / trial.step
    least = closing + sum(cost for _, cost in jobs) + _FEWEST_STEPS
    what = f"{_FEWEST_STEPS} steps and the last preview"
    run.require_time(run.cache_seconds + trial.start + least * trial.step, what)

    steps = max(trial.steps_left() - closing, 1)
    settings = _intervals(config, jobs, done, steps, trial.step, state)
    jobs = [(_rescheduled(job, config, settings), cost) for job, cost in jobs]
    settings = config.for_length(trial.run.capped(length_that_fits(done, steps, jobs))) | settings
    costs = {"step_seconds": trial.step, "job_steps": [cost for _, cost in jobs]}
    return flatten(size) | settings, costs | {"closing_steps": closing}


def _intervals(
    config: RunConfig,
    jobs: Sequence[tuple[Job, float]],
    done: int,
    steps: float,
    step_seconds: float,
    state_bytes: int,
) -> dict[str, int]:
    """Turns intervals of time into steps. `steps` is the time that is left."""

    def cost_of(setting: str) -> float:
        return sum(cost for job, cost in jobs if _follows(job, config) and job.setting == setting)

    # A kill loses the steps since the last checkpoint: a twentieth of the run, or ten minutes.
    writing = state_bytes / _WRITTEN_BYTES_PER_S / step_seconds
    copying = state_bytes / _COPIED_BYTES_PER_S / step_seconds
    save_every = max(min(steps / 20, 600 / step_seconds), copying / _SAVING_SHARE, 2 * writing)
    intervals = {"save_every": math.ceil(save_every)}
    if cost := cost_of("eval_every"):  # a better model is copied too, and is a quarter of the state
        every = max((cost + copying / 4) / _VALIDATION_SHARE, min(steps / 200, 60 / step_seconds))
        intervals["eval_every"] = math.ceil(max(every, writing))
    if cost := cost_of("sample_every"):
        previews = min(int(_PREVIEW_SHARE * steps / cost), _PREVIEWS)
        # One is the last and one is early. No other falls just before an end that may yet move.
        spacing = 1 / (previews - 1.5) if previews > 2 else 4
        intervals["sample_every"] = math.ceil(spacing * (done + steps))
        if previews > 1:
            intervals["first_sample"] = done + math.ceil(steps / 20)
    return intervals


def _follows(job: Job, config: RunConfig) -> bool:
    """Whether the plan chooses this job's interval."""
    is_its_own = job.every > 0 and getattr(config, job.setting) in (None, job.every)
    return is_its_own and not config.is_typed(job.setting)


def _rescheduled(job: Job, config: RunConfig, intervals: Mapping[str, int]) -> Job:
    if not _follows(job, config):
        return job
    early = intervals.get("first_sample", 0) if job.setting == "sample_every" else 0
    return job._replace(every=intervals.get(job.setting, job.every), also_at=early)
