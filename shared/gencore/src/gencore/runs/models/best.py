"""best.safetensors: the model at the best value of one score."""

import shutil
from pathlib import Path

from gencore.console import say
from gencore.files import replacing
from gencore.run_folder import BEST_NAME
from gencore.runs.checkpoints.rotation import list_checkpoints
from gencore.runs.models.saved_model import SavedModel, write_model

_HIGHER_IS_BETTER = ("accuracy", "psnr", "ssim", "precision", "recall", "clip_score", "usage")


class Best:
    """A resume goes back to a checkpoint, so what was best at each recent one is kept too.

    Those files are `.best/STEP_VALUE.safetensors`. Only those after the step `since` compete.
    """

    def __init__(self, run: Path, score: str, since: int = 0) -> None:
        self._run, self._folder, self.since = run, run / ".best", since
        self._sign = -1 if any(word in score for word in _HIGHER_IS_BETTER) else 1

    def is_beaten_by(self, value: float) -> bool:
        kept = {step: path for step, path in self._kept().items() if step > self.since}
        best = float(kept[max(kept)].stem.partition("_")[2]) if kept else self._sign * float("inf")
        return self._sign * value < self._sign * best

    def replace(self, model: SavedModel, value: float, last_save: int) -> None:
        """`last_save` is the step of the newest checkpoint, which may not be written yet."""
        write_model(model, self._folder / f"{model.step}_{value!r}.safetensors")
        kept = self._kept()
        marks = [*list(list_checkpoints(self._run / "checkpoints"))[-2:], last_save, model.step]
        needed = {max((step for step in kept if step <= mark), default=0) for mark in marks}
        for step in kept.keys() - needed:
            kept[step].unlink()
        self._publish()

    def go_back_to(self, step: int) -> None:
        kept = self._kept()
        if kept and max(kept) > step:
            (self._run / BEST_NAME).unlink(missing_ok=True)
        for later in (later for later in kept if later > step):
            kept[later].unlink()
        self._publish()

    def set_aside(self) -> None:
        """Keeps the best model so far, which the next measure on other samples will replace."""
        message = "The held-out samples have changed, so the comparison of models starts anew."
        if (self._run / BEST_NAME).exists():
            self._publish(name := f"best-until-step-{self.since:08d}.safetensors")
            message += f" The best one so far stays as {self._run / name}."
        say(message)

    def _kept(self) -> dict[int, Path]:
        paths = self._folder.glob("[0-9]*_*.safetensors")
        return {int(path.stem.partition("_")[0]): path for path in paths}

    def _publish(self, name: str = BEST_NAME) -> None:
        if kept := self._kept():
            with replacing(self._run / name) as aside:
                shutil.copyfile(kept[max(kept)], aside)
