"""Weights & Biases as a second copy of the log. Whatever goes wrong there, training goes on."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gencore.console import warn
from gencore.files import write_text
from gencore.settings import RunConfig
from gencore.settings.schema import to_plain

_TIMEOUTS = {"init_timeout": 30.0, "login_timeout": 30.0, "finish_timeout": 20.0}


class WandbLog:
    def __init__(self, folder: Path, config: RunConfig, *, enabled: bool) -> None:
        self._run: Any = None
        if enabled and config.wandb_project:
            with self._guard():
                self._start(folder, config)

    def row(self, row: Mapping[str, Any]) -> None:
        if self._run is not None:
            with self._guard():
                self._run.log(dict(row))

    def picture(self, step: int, name: str, path: Path) -> None:
        if self._run is not None:
            with self._guard():
                self._run.log({"step": step, name: self._wandb.Image(str(path))})

    def table(
        self,
        step: int,
        name: str,
        captions: Sequence[str],
        columns: Sequence[str],
        pictures: Sequence[Sequence[Any]],
    ) -> None:
        if self._run is not None:
            with self._guard():
                table = self._wandb.Table(columns=["caption", *columns])
                for caption, row in zip(captions, pictures, strict=True):
                    table.add_data(caption, *map(self._wandb.Image, row))
                self._run.log({"step": step, name: table})

    def finish(self, *, failed: bool) -> None:
        if self._run is not None:
            run, self._run = self._run, None
            with self._guard():
                run.finish(exit_code=int(failed))

    def _start(self, folder: Path, config: RunConfig) -> None:
        import wandb

        self._wandb = wandb
        id_file = folder / "wandb" / "run-id"
        if not id_file.exists():
            write_text(id_file, secrets.token_hex(6))
        timeouts = {k: v for k, v in _TIMEOUTS.items() if k in wandb.Settings.model_fields}
        self._run = wandb.init(
            project=config.wandb_project,
            entity=config.wandb_entity,
            name=config.wandb_name or folder.resolve().name,
            id=id_file.read_text().strip(),
            resume="allow",
            dir=str(folder),
            settings=wandb.Settings(console="off", **timeouts),
        )
        self._run.config.update(to_plain(config), allow_val_change=True)
        # wandb drops rows whose own step runs backwards, as it would after a kill.
        self._run.define_metric("*", step_metric="step")

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            run, self._run = self._run, None
            if run is not None:
                # Left open, it would be handed to the next training in this process.
                with suppress(Exception):
                    run.finish(exit_code=1)
            cause = "run `pip install wandb`" if isinstance(error, ImportError) else error
            warn(f"wandb is off for the rest of this job ({cause}). metrics.jsonl is complete.")
