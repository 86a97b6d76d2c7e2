"""A time budget's plan and clock, from one of a run's jobs to the next."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from gencore.console import say
from gencore.errors import UserError
from gencore.files import write_text
from gencore.processes import World
from gencore.run_folder import CLOCK_NAME, CONFIG_NAME, PLAN_NAME
from gencore.runs.clock import Clock
from gencore.runs.job import Job
from gencore.runs.pace import Pace, length_that_fits
from gencore.runs.plan import Plan
from gencore.runs.resuming import digest
from gencore.settings import RunConfig

C = TypeVar("C", bound=RunConfig)


class Timekeeper:
    """Every rank calls it alike. `state` is that of the checkpoint, and empty in a new run."""

    def __init__(self, config: RunConfig, world: World, home: Path, folder: Path) -> None:
        self._world, self._home, self._folder = world, home, folder
        self._blank = Plan(config.budget_seconds(), request=digest(config, world.size))
        self.plan = Plan.read(home) or self._blank
        self.clock = Clock(config, world)
        self.pace: Pace | None = None
        self._most_steps: int | None = None

    def start(self, config: C, state: Mapping[str, Any], exits: ExitStack) -> C:
        """Goes on with the stored plan and the time used, unless they are of other settings."""
        if self.plan.step_seconds and state and state["config"].get("time_budget"):
            done, length = state["step"], state["config"]["max_steps"]
            self.clock.go_on_from(self._home, self.plan.seconds * done / length)
            if done < length or self._extends(config, state):
                exits.enter_context(self.clock.running(self._folder))
            return config.with_untyped({"max_steps": length})
        if self.plan is self._blank or self.plan.request != self._blank.request:
            self.plan = self._blank
        else:
            self.clock.go_on_from(self._home, 0)
        self._world.barrier()  # all ranks have read both
        exits.push(self._forget_if_refused)
        exits.enter_context(self.clock.running(self._folder))
        return config

    def add_to_plan(self, settings: Mapping[str, Any], **costs: Any) -> None:
        self.plan = replace(self.plan, settings={**self.plan.settings, **settings}, **costs)
        self._world.on_main(lambda: self.plan.write(self._folder))

    def begin(self, config: C, state: Mapping[str, Any], most_steps: int | None) -> C:
        """Before the first step. A budget that is larger than the checkpoint's extends the run."""
        plan, self._most_steps = self.plan, most_steps
        if not plan.step_seconds:
            raise UserError("This trainer calls no `plan_budget`, so give it --max-steps instead.")
        if state and self._extends(config, state):
            steps = self.clock.seconds_left() / plan.step_seconds
            steps -= plan.closing_steps + sum(plan.job_steps)
            length = length_that_fits(state["step"], steps, ())
            config = config.with_untyped({"max_steps": min(length, most_steps or length)})
            config = config.stretched(state["step"])
        if config.revisions:
            self.pace = Pace(plan, self.clock, self._world, state)
        return config

    def revised(self, config: C, step: int, jobs: Sequence[Job]) -> C:
        """The settings for the steps after `step`. If they are new, they have been stored."""
        if (pace := self.pace) is None:
            return config
        had_ended = pace.early_end
        length, progress = pace.revision(step, config, jobs)
        if (length := min(length, self._most_steps or length)) == config.max_steps:
            return config
        if pace.early_end != had_ended:
            say(f"Ending early, at step {length:,}. {pace.early_end}")
        config = config.revised(step, progress, length)

        def store() -> None:
            write_text(self._folder / CONFIG_NAME, config.to_yaml(with_tokens=False))
            pace.plan.write(self._folder)

        self._world.on_main(store)
        return config

    def _extends(self, config: RunConfig, state: Mapping[str, Any]) -> bool:
        before = replace(config, time_budget=state["config"].get("time_budget"))
        return self.clock.budget > before.budget_seconds() and not state.get("early_end")

    def _forget_if_refused(self, kind: type[BaseException] | None, *_: object) -> None:
        is_refused = kind and issubclass(kind, UserError) and self.pace is None
        for name in (PLAN_NAME, CLOCK_NAME) if is_refused and self._world.is_main else ():
            (self._folder / name).unlink(missing_ok=True)
