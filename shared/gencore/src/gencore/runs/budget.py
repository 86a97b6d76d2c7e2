"""`--time-budget`: time some throwaway steps, then train for as many as the time allows."""

import functools
import json
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

from gencore.command import is_out_of_memory, seconds_since_start
from gencore.console import muted, say, warn
from gencore.errors import UserError
from gencore.files import write_text
from gencore.locks import folder_lock
from gencore.processes import World, open_world
from gencore.run_folder import PLAN_NAME
from gencore.runs.checkpoints.rotation import list_checkpoints
from gencore.runs.trial import Timing, trial
from gencore.settings import RunConfig, flatten, updated

C = TypeVar("C", bound=RunConfig)
Train = TypeVar("Train", bound=Callable[..., Path])

FORMAT = 1
_ENDLESS = 10**9  # so that the trial of a finished run has steps left
_MOST_PREVIEWS, _PREVIEW_SHARE = 4, 0.03
_START_SHARE = 0.04
_CLOSING_SECONDS = 1.5  # the last checkpoint, the model file, the report, and Python's exit


def within_budget(train: Train) -> Train:
    """Lets `train` take `--time-budget`. It goes below `on_every_rank`."""

    @functools.wraps(train)
    def planned(config: RunConfig, *more: Any, **named: Any) -> Path:
        def train_with(config: RunConfig) -> Path:
            return train(config, *more, **named)

        if config.time_budget is None:
            return train_with(config)
        began = time.monotonic() - seconds_since_start()
        config.require_one_length()
        home = Path(config.run_dir).expanduser()
        with open_world(config) as world:
            plan = world.on_main(lambda: _read_plan(home))
            plan = _rescaled(plan, config) if plan else _make_plan(train_with, config, world, began)
            world.on_main(lambda: None if config.dry_run else _write_plan(plan, home))
            config = _following(config, plan["settings"])
            say(
                f"Plan for {config.time_budget}: {config.max_steps:,} steps of "
                f"{plan['step_seconds']:.3g} s, with {_listed(plan['settings'])}."
            )
            return train_with(config)

    return cast(Train, planned)


def _make_plan(train: Callable[[C], Path], config: C, world: World, began: float) -> dict[str, Any]:
    """Climbs the ladder of sizes while the next one can still take the steps that it needs."""
    budget = config.budget_seconds()
    trial_seconds = min(max(0.025 * budget, 2), 30)
    is_resumed = bool(list_checkpoints(Path(config.run_dir, "checkpoints").expanduser()))
    is_new = not (is_resumed or config.init_from)
    say(f"Timing some steps, to plan for {config.time_budget}.")

    def time_size(size: Mapping[str, Any], seconds: float = trial_seconds) -> Timing:
        asked = replace(_following(config, size), dry_run=True)
        asked = replace(asked, max_steps=_ENDLESS) if is_resumed else asked
        with trial(seconds, keeps_cache=not config.dry_run) as timing, muted():
            train(asked)
        return Timing(**world.gather(vars(timing))[0])

    def seconds_left() -> float:
        return world.gather(budget - (time.monotonic() - began))[0] - _CLOSING_SECONDS

    (size, _), *larger = config.ladder() if is_new and config.ladder() else [({}, 0)]
    timing = time_size(size)
    for candidate, least_steps in larger:
        if seconds_left() / timing.step < 1.5 * least_steps:  # a larger size is slower than that
            break
        try:
            measured = time_size(candidate)
        except RuntimeError as error:
            if not is_out_of_memory(error) or world.size > 1:  # other ranks would wait for ever
                raise
            break
        if seconds_left() / measured.step < least_steps:
            break
        size, timing = candidate, measured

    if timing.start > _START_SHARE * budget:  # most of a first start is imports, which are done now
        timing = replace(timing, start=time_size(size, seconds=0).start)
    sized = _following(config, size)
    steps, previews = _fit(sized, timing, seconds_left() - timing.start)
    if steps < 10:
        warn(f"after starting, {config.time_budget} leaves time for only {steps} step(s).")
    settings = {**flatten(size), **sized.for_length(timing.done + steps)}
    if sized.sample_every:
        settings["sample_every"] = math.ceil(settings["max_steps"] / previews)
    untyped = {key: value for key, value in settings.items() if not config.is_typed(key)}
    return {"format": FORMAT, "seconds": budget, "step_seconds": timing.step, "settings": untyped}


def _fit(config: RunConfig, timing: Timing, seconds: float) -> tuple[int, int]:
    """How many steps and previews fill `seconds`. Each periodic job also runs at the last step."""
    jobs = dict(timing.jobs)  # by their interval
    previews = 1
    if not config.is_typed("sample_every") and (cost := jobs.pop(config.sample_every, 0)):
        previews = min(max(int(_PREVIEW_SHARE * seconds / cost), 1), _MOST_PREVIEWS)
        seconds -= previews * cost
    # On average, the last interval of a job is half used.
    seconds -= sum(jobs.values()) / 2
    each = timing.step + sum(cost / every for every, cost in jobs.items())
    return max(1, int(seconds / each)), previews


def _rescaled(plan: dict[str, Any], config: RunConfig) -> dict[str, Any]:
    """Another budget for a planned run changes its length in proportion, and nothing else."""
    steps = round(plan["settings"]["max_steps"] * config.budget_seconds() / plan["seconds"])
    settings = {**plan["settings"], "max_steps": max(steps, 1)}
    return {**plan, "seconds": config.budget_seconds(), "settings": settings}


def _following(config: C, settings: Mapping[str, Any]) -> C:
    return updated(config, {k: v for k, v in flatten(settings).items() if not config.is_typed(k)})


def _listed(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in settings.items() if key != "max_steps")


def _read_plan(home: Path) -> dict[str, Any] | None:
    path = home / PLAN_NAME
    if not path.exists():
        return None
    try:
        plan = json.loads(path.read_bytes())
        if plan["format"] > FORMAT:
            raise UserError(f"{path} has plan format {plan['format']}. Upgrade to read it.")
        return {key: plan[key] for key in ("format", "seconds", "step_seconds", "settings")}
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"{path} is not a run's plan. Move it, or choose another --run-dir."
        ) from None


def _write_plan(plan: Mapping[str, Any], home: Path) -> None:
    """Only the first plan is kept, so that each budget always means the same length."""
    with folder_lock(home):
        if not (home / PLAN_NAME).exists():
            write_text(home / PLAN_NAME, json.dumps(plan, indent=1) + "\n")
