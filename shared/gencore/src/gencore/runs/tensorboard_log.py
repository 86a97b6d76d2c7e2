"""TensorBoard as a second copy of the log. Whatever goes wrong there, training goes on."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gencore.console import warn


class TensorBoardLog:
    def __init__(self, folder: Path, done: int, *, enabled: bool) -> None:
        self._writer: Any = None
        if enabled:
            with self._guard():
                from torch.utils.tensorboard import SummaryWriter

                # Hides what a killed job wrote past its last checkpoint.
                self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=done + 1)

    def row(self, row: Mapping[str, Any]) -> None:
        if self._writer is not None:
            with self._guard():
                for name, value in row.items():
                    if name != "step" and isinstance(value, int | float):
                        self._writer.add_scalar(name, value, row["step"])
                self._writer.flush()

    def picture(self, step: int, name: str, picture: Image.Image) -> None:
        if self._writer is not None:
            with self._guard():
                pixels = np.array(picture.convert("RGB"))
                self._writer.add_image(name, pixels, step, dataformats="HWC")

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with suppress(Exception):  # every line was flushed as it came
                writer.close()

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._writer = None  # not closed: that would wait for a thread that may have died
            cause = "run `pip install tensorboard`" if isinstance(error, ImportError) else error
            warn(
                f"TensorBoard is off for the rest of this job ({cause}). metrics.jsonl is complete."
            )
