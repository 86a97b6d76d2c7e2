"""One job's hold on a run folder. The training loop calls it; it never calls the loop."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from gencore.console import say, warn
from gencore.data.batches import Batches
from gencore.data.source import Filter, Source, Transform
from gencore.errors import RunError, Stopped
from gencore.files import write_text
from gencore.locks import LOCK_NAME, folder_lock
from gencore.processes import StopSignal, World
from gencore.runs import resuming
from gencore.runs.checkpoint_format import read_part, read_state
from gencore.runs.checkpoints import Checkpoints, Stateful, list_checkpoints, newest_whole
from gencore.runs.log import Log
from gencore.runs.model_files import MODEL_NAME, from_checkpoint, write_model
from gencore.runs.report import REPORT_NAME, write_report
from gencore.settings import RunConfig
from gencore.settings.schema import to_plain

C = TypeVar("C", bound=RunConfig)

_REPORT_SECONDS = 30


class Run(Generic[C]):
    """Entering locks the folder and checks the settings against its newest whole checkpoint.

    Then, on every rank: `resume` once, `end_step` after each step, and `finish`.
    """

    log: Log
    """Available after `resume`."""

    def __init__(self, config: C, world: World) -> None:
        self.config = resuming.with_absolute_paths(config.resolved())
        """The settings to train with: on a resume, the fixed ones are as the run used them."""
        self.folder = Path(self.config.run_dir).expanduser()
        self.saved_description: dict[str, Any] | None = None
        """The `description` in the checkpoint that will be resumed; None in a new run."""
        self._world = world
        self._requested = to_plain(self.config)
        self._exits = ExitStack()
        self._checkpoint: Path | None = None
        self._reported_at = time.monotonic()

    @property
    def is_new(self) -> bool:
        return self._checkpoint is None

    def __enter__(self) -> Self:
        with ExitStack() as exits:
            name = self._world.on_main(lambda: self._claim(exits))
            if name is not None:
                self._checkpoint = self.folder / "checkpoints" / name
                state = read_state(self._checkpoint)
                self.config = resuming.continued(self.config, state, self.folder)
                self._requested, self.saved_description = state["requested"], state["description"]
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._exits.__exit__(*error)

    def saved_part(self, name: str) -> Any:
        """One part's state in the checkpoint, for a frozen part that is needed before `resume`."""
        assert self._checkpoint is not None, "a new run has no checkpoint"
        return read_part(self._checkpoint, name)

    def batches(self, source: Source, transform: Transform, keep: Filter | None = None) -> Batches:
        """The loader that the settings describe. Its workers end with the run."""
        config = self.config
        batches = Batches(
            source,
            transform,
            self._world,
            global_batch_size=config.global_batch_size,
            device_batch_size=config.device_batch_size,
            seed=config.seed,
            workers=config.workers,
            keep=keep,
            max_bad_share=config.source.max_bad_share,
        )
        return self._exits.enter_context(batches)

    def resume(
        self,
        parts: Mapping[str, Stateful],
        *,
        description: Mapping[str, Any],
        export: Mapping[str, str],
        config: C | None = None,
        done: int = 0,
    ) -> int:
        """Restore `parts` from the checkpoint, if there is one, and return the steps done.

        A part's `counts()`, if it has them, join each log line. The model file will hold
        `description` and the tensors of the parts in `export`, each behind the prefix given there.
        Pass `config` if the trainer has replaced settings since entering, and `done` if a new run
        takes over from a checkpoint of the original code, at a step below `max_steps`.
        """
        self.config = config or self.config
        self._parts = parts
        self._notes = {
            "package": self.config.PACKAGE,
            "requested": self._requested,
            "config": to_plain(self.config),
            "description": dict(description),
            "export": dict(export),
        }
        self._checkpoints = Checkpoints(
            self.folder / "checkpoints", self._world, parts, self.config.keep_last
        )
        self._exits.callback(self._checkpoints.close)
        if self._checkpoint is not None:
            self._checkpoints.restore(self._checkpoint)
            done = read_state(self._checkpoint)["step"]
        self._stop = self._exits.enter_context(StopSignal())
        self._world.barrier()  # all ranks have read before anything is changed
        if self._world.is_main:
            self._checkpoints.clear_after(done)
            write_text(self.folder / resuming.CONFIG_NAME, self.config.to_yaml())
        self._announce(done)
        self.log = Log(self.folder, self.config, self._world, done)
        self._exits.push(self._close_log)
        self._world.barrier()  # wandb may take long to start
        return done

    def is_due(self, step: int, every: int) -> bool:
        """Every so many steps and at the last; never if `every` is 0."""
        return every > 0 and (step % every == 0 or step == self.config.max_steps)

    def end_step(self, step: int) -> None:
        """Log and save when due. After a signal to any rank, all save and raise `Stopped`."""
        config = self.config
        stopping = self._world.any(self._stop.received()) and step < config.max_steps
        is_kept = config.keep_every > 0 and step % config.keep_every == 0
        saving = stopping or is_kept or self.is_due(step, config.save_every)
        if self.log.end_step(step, write=stopping or step == config.max_steps):
            self._write_line(step)
        self._checkpoints.wait(block=False)
        if saving:
            self._checkpoints.save(step, self._notes, keep=is_kept)
            self._world.barrier()  # a slow disk must not run down the next collective's timeout
        if stopping:
            self._world.on_main(self._checkpoints.wait)
            raise Stopped(f"Stopped and saved at step {step}. Run the same command to go on.")

    def finish(self) -> Path:
        """Write model.safetensors from the last checkpoint, and return the run's folder."""

        def export() -> None:
            self._checkpoints.wait()
            *_, last = list_checkpoints(self.folder / "checkpoints").values()
            write_model(from_checkpoint(last), self.folder / MODEL_NAME)

        self._world.on_main(export)
        self.log.close(failed=False)
        say(f"Done. Weights: {self.folder / MODEL_NAME}  Report: {self.folder / REPORT_NAME}")
        return self.folder

    def _claim(self, exits: ExitStack) -> str | None:
        if not self.folder.exists():
            exits.callback(self._remove_if_unused)
        exits.enter_context(folder_lock(self.folder))
        checkpoint = newest_whole(self.folder / "checkpoints")
        if checkpoint is None:
            resuming.require_unused(self.folder, self.config.PACKAGE)
        return None if checkpoint is None else checkpoint.name

    def _remove_if_unused(self) -> None:
        """Bad input should not leave an empty run behind."""
        with suppress(OSError):
            if [path.name for path in self.folder.iterdir()] == [LOCK_NAME]:
                (self.folder / LOCK_NAME).unlink()
                self.folder.rmdir()

    def _announce(self, done: int) -> None:
        world, config = self._world, self.config
        if done >= config.max_steps:
            say(f"{self.folder} has done {done} steps already. Raise --max-steps to extend it.")
            return
        start = f"Resuming {self.folder} after step {done}" if done else f"Starting {self.folder}"
        say(
            f"{start}: {config.max_steps} steps of {config.global_batch_size} samples "
            f"on {world.size} × {world.kind}, {world.precision}."
        )

    def _write_line(self, step: int) -> None:
        counts: dict[str, int] = {}
        for part in self._parts.values():
            for name, count in getattr(part, "counts", dict)().items():
                counts[name] = counts.get(name, 0) + count
        try:
            self.log.write(step, counts)
        except OSError as error:
            raise RunError(
                f"Could not write the log in {self.folder}: {error.strerror}. Checkpoints are "
                "intact. Mend that, then run the same command to go on."
            ) from None
        if time.monotonic() - self._reported_at > _REPORT_SECONDS:
            self._report()

    def _report(self) -> None:
        if self._world.is_main:
            try:
                write_report(self.folder, self.config.PACKAGE, self.config.max_steps)
            except OSError as error:
                warn(f"could not write {REPORT_NAME}: {error.strerror}.")
        self._reported_at = time.monotonic()

    def _close_log(self, kind: type[BaseException] | None, *_: object) -> None:
        self._report()
        self.log.close(failed=kind not in (None, Stopped))
