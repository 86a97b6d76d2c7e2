"""`--time-budget`: time some throwaway steps, then plan as many as the time allows."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, TypeVar

from gencore.command import is_out_of_memory
from gencore.console import muted, say, warn
from gencore.runs.dry_run import seconds_of, time_steps
from gencore.runs.plan import Plan
from gencore.runs.run import Job, Run
from gencore.settings import RunConfig, flatten


class HasJobs(Protocol):
    @property
    def jobs(self) -> Sequence[Job]: ...


S = TypeVar("S", bound=HasJobs)

# So many previews are made, unless they are so slow that they would take over that share.
_PREVIEWS, _PREVIEW_SHARE = 4, 0.5
_START_SHARE = 0.04
_CLOSING_SECONDS = 1.5  # the last checkpoint, the model file, the report, and Python's exit


@dataclass(frozen=True)
class _Timing:
    """In seconds."""

    start: float
    """From setting up to the end of a first step, less a usual step."""
    step: float
    jobs: list[tuple[int, float]]
    done: int
    """The steps that the run has taken already."""


def plan_budget(
    run: Run[Any], set_up: Callable[[Run[Any]], S], take_step: Callable[[S, int], None]
) -> None:
    """With `--time-budget`, make `run.config` a run that fills the time. Call on every rank.

    `set_up(run)` builds a model from `run.config` and calls `run.resume`. It is called on a
    rehearsal of the run for each size that is timed.
    """
    if run.config.time_budget is None:
        return
    if run.plan is None:
        say(f"Timing some steps, to plan for {run.config.time_budget}.")
        run.follow(_make_plan(run, lambda *asked: _time(run, set_up, take_step, *asked)))
    say(f"Plan for {run.config.time_budget}: {run.plan}.")


def _time(
    run: Run[Any],
    set_up: Callable[[Run[Any]], S],
    take_step: Callable[[S, int], None],
    size: Mapping[str, Any],
    seconds: float,
) -> _Timing:
    with muted(), run.rehearsal(run.config.with_untyped(size)) as rehearsal:
        began = time.perf_counter()
        setup = set_up(rehearsal)
        start = time.perf_counter() - began
        first, usual = time_steps(
            rehearsal, partial(take_step, setup), lambda count, took: count >= 3 and took > seconds
        )
        step = rehearsal.done + 1
        jobs = [(job.every, seconds_of(job.do, step, run)) for job in setup.jobs if job.every]
    return _Timing(*run.world.gather([start + first - usual, usual, jobs, rehearsal.done])[0])


def _make_plan(run: Run[Any], time_size: Callable[[Mapping[str, Any], float], _Timing]) -> Plan:
    """Takes larger sizes while the next one can still take the steps that it needs."""
    config, budget = run.config, run.config.budget_seconds()
    seconds = min(max(0.025 * budget, 2), 30)

    def seconds_left() -> float:
        return run.world.gather(budget - (time.time() - config.started))[0] - _CLOSING_SECONDS

    is_free = run.is_new and not (config.init_from or config.is_typed(*config.SIZES))
    size: Mapping[str, Any] = {}
    timing = time_size(size, seconds)
    for larger, least_steps in config.LADDER if config.choose_size and is_free else ():
        if seconds_left() / timing.step < 1.5 * least_steps:  # a larger size is slower than that
            break
        try:
            measured = time_size(larger, seconds)
        except RuntimeError as error:
            if not is_out_of_memory(error) or run.world.size > 1:  # others would wait for ever
                raise
            break
        if seconds_left() / measured.step < least_steps:
            break
        size, timing = larger, measured

    if timing.start > _START_SHARE * budget:  # most of a first start is imports, which are done now
        timing = replace(timing, start=time_size(size, 0).start)
    sized = config.with_untyped(size)
    steps, previews = _fit(sized, timing, seconds_left() - timing.start - run.cache_seconds)
    if steps < 10:
        warn(f"after starting, {config.time_budget} leaves time for only {steps} step(s).")
    settings = {**flatten(size), **sized.for_length(timing.done + steps)}
    if sized.sample_every:
        settings["sample_every"] = math.ceil(settings["max_steps"] / max(previews - 1, 1))
    if sized.sample_every and previews > 1:
        settings["first_sample"] = timing.done + max(steps // 20, 1)
    return Plan(budget, timing.step, {k: v for k, v in settings.items() if not config.is_typed(k)})


def _fit(config: RunConfig, timing: _Timing, seconds: float) -> tuple[int, int]:
    """How many steps and previews fill `seconds`. Each job also runs at the last step."""
    jobs = {every: sum(c for e, c in timing.jobs if e == every) for every, _ in timing.jobs}
    previews = 1  # one of several is the early one
    if not config.is_typed("sample_every") and (cost := jobs.pop(config.sample_every, 0)):
        previews = min(max(int(_PREVIEW_SHARE * seconds / cost), 1), _PREVIEWS)
        seconds -= previews * cost
    # On average, the last interval of a job is half used.
    seconds -= sum(jobs.values()) / 2
    each = timing.step + sum(cost / every for every, cost in jobs.items())
    return max(1, int(seconds / each)), previews
