"""`--time-budget`: time some throwaway steps, then plan as many as the time allows."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from gencore.console import say
from gencore.errors import UserError
from gencore.processes.devices import precisions_to_try
from gencore.runs.dry_run import bytes_of
from gencore.runs.job import Job
from gencore.runs.pace import length_that_fits
from gencore.runs.run import Run
from gencore.runs.trial import S, Timing, Trial
from gencore.settings import RunConfig, flatten

# The most of the time that each may take.
_PREVIEW_SHARE, _VALIDATION_SHARE, _SAVING_SHARE = 0.025, 0.015, 0.005
_PREVIEWS, _FEWEST_STEPS = 4, 10
# A size that needs more passes over the data than this has memorised it before it is better.
_MOST_EPOCHS_FOR_A_SIZE = 500
# Compiling takes a minute or two, and gains far less on a CPU. It is tried from these budgets on.
_SECONDS_FOR_COMPILING = {"cuda": 3600, "cpu": 4 * 3600}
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
    reason = ""
    if not (run.plan and run.plan.step_seconds):
        say(f"Timing some steps, to plan for {run.config.time_budget}.")
        with Trial(run, set_up, take_step) as trial:
            timing, reason = _choose_size(run, trial)
            settings, costs = _plan(run, trial, _time_as_it_will_run(run, trial, timing))
        run.follow(settings, **costs)
    if run.is_new:
        say(f"Plan for {run.config.time_budget}: {run.plan}.")
    if reason:
        say(f"A larger model {reason}.")


def _choose_size(run: Run[Any], trial: Trial[Any]) -> tuple[Timing, str]:
    """The largest size that has the pictures and the steps that it needs, and why not the next."""
    config = run.config
    timing = _fastest(run, trial, {}) or trial.time({})  # under FSDP it may fit all the same
    for larger, least_steps in config.larger_sizes() if run.is_new else ():
        batch = config.with_untyped(larger).global_batch_size
        if run.sample_count(needed := least_steps * batch // _MOST_EPOCHS_FOR_A_SIZE) < needed:
            return timing, f"needs {needed:,} training samples, or it memorises them"
        too_slow = f"is better only after {least_steps:,} steps, for which the time is too short"
        # Timing a size may take a download. On a CPU, a step's cost grows at least with its batch.
        growth = batch / trial.config_with(timing.settings).global_batch_size
        least_slowdown = max(1.5, growth) if run.world.kind == "cpu" else 1.5
        if trial.steps_left(timing) < least_slowdown * least_steps:
            return timing, too_slow
        try:
            measured = _fastest(run, trial, larger)
        except UserError as error:  # such as a part of it that cannot be downloaded
            return timing, f"cannot be set up: {str(error).rstrip('.')}"
        if measured is None:
            return timing, "does not fit in memory at any device batch"
        if trial.steps_left(measured) < least_steps:
            return timing, too_slow
        timing = measured
    return timing, ""


def _fastest(run: Run[Any], trial: Trial[Any], size: Mapping[str, Any]) -> Timing | None:
    """A size at its best precision. None if it does not fit."""
    is_free = run.is_new and run.config.precision == "auto" and not run.config.is_typed("precision")
    precisions = precisions_to_try(run.world) if is_free else ()
    choices = [{"precision": precision} for precision in precisions] or [{}]
    timings = [trial.fit(flatten(size) | choice) for choice in choices]
    return min(filter(None, timings), key=lambda timing: timing.step, default=None)


def _time_as_it_will_run(run: Run[Any], trial: Trial[Any], timing: Timing) -> Timing:
    """Leaves the trial with that rehearsal, and compiled if that is faster."""
    config, settings = trial.config_with(timing.settings), timing.settings
    # What a trainer does against overfitting depends on the length, and changes a step's cost.
    length = max(int(trial.steps_left(timing)), 1)
    each = config.global_batch_size / config.MANY_EPOCHS
    fewer, more = sorted([config.max_steps * each, length * each])
    if run.is_new and fewer <= run.sample_count(more) < more:
        timing = trial.time(settings := {**settings, "max_steps": length})
    is_free = run.is_new and config.choose_size and not config.is_typed("compile")
    repays = run.seconds_left() > _SECONDS_FOR_COMPILING.get(run.world.kind, math.inf)
    if is_free and repays and not config.dry_run:
        say("Compiling, to see whether that pays.")
        with suppress(RuntimeError):  # as on a machine without a compiler
            compiled = trial.time({**settings, "compile": True}, may_compile=True)
            if compiled.step < 0.95 * timing.step:
                return compiled
    is_current = trial.latest is timing and not config.compile
    return timing if is_current else trial.time(settings, may_compile=True)


def _plan(
    run: Run[Any], trial: Trial[Any], timing: Timing
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings for a run of the trial's latest size, and its costs."""
    size = {key: value for key, value in timing.settings.items() if key != "max_steps"}
    config, done = trial.config_with(size), trial.run.done
    jobs, state = trial.jobs(), sum(map(bytes_of, trial.run.parts.values()))
    closing = (_REPORT_SECONDS + state / _WRITTEN_BYTES_PER_S) / timing.step
    least = closing + sum(cost for _, cost in jobs) + _FEWEST_STEPS
    what = f"{_FEWEST_STEPS} steps and the last preview"
    run.require_time(run.cache_seconds + timing.start + least * timing.step, what)

    steps = max(trial.steps_left(timing) - closing, 1)
    epoch = ((run.source and run.source.sample_count()) or math.inf) / config.global_batch_size
    intervals = _intervals(config, jobs, done, steps, timing.step, state, epoch)
    jobs = [(_rescheduled(job, config, intervals), cost) for job, cost in jobs]
    length = length_that_fits(done, steps, jobs)
    settings = size | config.for_length(min(length, run.most_steps() or length)) | intervals
    costs = {"step_seconds": timing.step, "job_steps": [cost for _, cost in jobs]}
    return settings, costs | {"closing_steps": closing}


def _intervals(
    config: RunConfig,
    jobs: Sequence[tuple[Job, float]],
    done: int,
    steps: float,
    step_seconds: float,
    state_bytes: int,
    epoch: float,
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
        wanted = min(steps / 200, 60 / step_seconds, 5 * epoch)  # memorising must show in time
        every = max((cost + copying / 4) / _VALIDATION_SHARE, wanted, writing)
        intervals["eval_every"] = math.ceil(every)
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
