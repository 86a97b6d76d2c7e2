"""wandb and TensorBoard as second copies of the log. Whatever fails there, training goes on."""

import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gencore.console import warn
from gencore.files import write_text
from gencore.secrets import shareable
from gencore.settings import RunConfig, to_plain

_WANDB_SETTINGS: dict[str, Any] = {"init_timeout": 30, "login_timeout": 30, "finish_timeout": 20}
# Otherwise it uploads the terminal's text, the command line, paths, the host and the git remote.
_WANDB_SETTINGS |= {"console": "off", "x_disable_meta": True, "disable_git": True, "host": ""}
_WANDB_SETTINGS |= {"x_save_requirements": False, "save_code": False, "disable_job_creation": True}

Table = list[dict[str, str | Image.Image]]
"""Rows, each with its cells by the name of their column."""


class Wandb:
    NAME = "wandb"

    def start(self, folder: Path, config: RunConfig, done: int) -> None:
        import wandb

        self._wandb = wandb
        id_file = folder / "wandb" / "run-id"
        if not id_file.exists():
            write_text(id_file, secrets.token_hex(6))
        known = {k: v for k, v in _WANDB_SETTINGS.items() if k in wandb.Settings.model_fields}
        self._run = wandb.init(
            project=config.wandb_project,
            entity=config.wandb_entity,
            name=config.wandb_name or folder.resolve().name,
            id=id_file.read_text().strip(),
            resume="allow",
            dir=str(folder),
            settings=wandb.Settings(**known),
        )
        self._run.config.update(shareable(to_plain(config)), allow_val_change=True)
        # wandb drops rows whose own step runs backwards, as it would after a kill.
        self._run.define_metric("*", step_metric="step")

    def row(self, row: Mapping[str, Any]) -> None:
        self._run.log(dict(row))

    def picture(self, step: int, name: str, path: Path) -> None:
        self._run.log({"step": step, name: self._wandb.Image(str(path))})

    def table(self, step: int, name: str, rows: Table) -> None:
        table = self._wandb.Table(columns=list(rows[0]))
        for row in rows:
            table.add_data(
                *(x if isinstance(x, str) else self._wandb.Image(x) for x in row.values())
            )
        self._run.log({"step": step, name: table})

    def close(self, *, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))

    def abandon(self) -> None:
        self.close(failed=True)  # left open, it would be handed to this process's next training


class TensorBoard:
    NAME = "TensorBoard"

    def start(self, folder: Path, config: RunConfig, done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Hides what a killed job wrote past its last checkpoint.
        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=done + 1)

    def row(self, row: Mapping[str, Any]) -> None:
        for name, value in row.items():
            if name != "step" and isinstance(value, int | float):
                self._writer.add_scalar(name, value, row["step"])
        self._writer.flush()

    def picture(self, step: int, name: str, path: Path) -> None:
        with Image.open(path) as picture:
            self._writer.add_image(name, np.atleast_3d(np.array(picture)), step, dataformats="HWC")

    def table(self, step: int, name: str, rows: Table) -> None:
        """It has no tables, and gets the same cells as one picture."""

    def close(self, *, failed: bool) -> None:
        self._writer.close()

    def abandon(self) -> None:
        """Closing would wait for a thread that may have died."""


class Dashboards:
    """Those that the settings ask for. One that fails is dropped, with a warning."""

    def __init__(self, folder: Path, config: RunConfig, done: int, *, enabled: bool) -> None:
        wanted: dict[Wandb | TensorBoard, object]
        wanted = {Wandb(): config.wandb_project, TensorBoard(): config.tensorboard}
        self._boards = [board for board, is_on in wanted.items() if enabled and is_on]
        self.each(lambda board: board.start(folder, config, done))

    def each(self, action: Callable[[Wandb | TensorBoard], None]) -> None:
        for board in list(self._boards):
            try:
                action(board)
            except Exception as error:
                self._boards.remove(board)
                with suppress(Exception):
                    board.abandon()
                is_absent = isinstance(error, ImportError)
                cause = f"run `pip install {board.NAME.lower()}`" if is_absent else error
                warn(
                    f"{board.NAME} is off for the rest of this job ({cause}). "
                    "metrics.jsonl is complete."
                )

    def close(self, *, failed: bool) -> None:
        self.each(lambda board: board.close(failed=failed))
        self._boards = []
