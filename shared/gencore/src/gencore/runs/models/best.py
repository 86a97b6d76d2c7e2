"""best.safetensors: the model at the best value of one score."""

import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from gencore.console import say, warn
from gencore.files import replacing
from gencore.processes import World
from gencore.run_folder import BEST_NAME
from gencore.runs.checkpoints.rotation import list_checkpoints
from gencore.runs.models.saved_model import SavedModel, write_model
from gencore.settings import RunConfig

_HIGHER_IS_BETTER: tuple[str, ...]
_HIGHER_IS_BETTER = ("accuracy", "psnr", "ssim", "precision", "recall", "clip_score", "usage")
_HIGHER_IS_BETTER += ("codebook_perplexity",)


class Best:
    """A resume goes back to a checkpoint, so what was best at each recent one is kept too.

    Those files are `.best/STEP_VALUE.safetensors`. Only those after the step `since` compete.
    """

    def __init__(
        self, run: Path, config: RunConfig, world: World, held_out: str | None, writer: Executor
    ) -> None:
        """`held_out` tells this job's held-out samples from others."""
        self._run, self._folder, self._config, self._world = run, run / ".best", config, world
        self._sign = -1 if any(word in config.best_by for word in _HIGHER_IS_BETTER) else 1
        self._held_out, self.since = held_out, 0
        self._starts_anew = self._has_score = False
        self._value = self._sign * float("inf")  # known to the main rank
        self._writer = writer
        self._writing: Future[None] | None = None

    def notes_after(self, state: Mapping[str, Any], step: int) -> dict[str, Any]:
        """Go on from a checkpoint's `state` at `step`. Returns what later checkpoints must note."""
        held_out = self._held_out or state.get("held_out")
        self._starts_anew = state.get("held_out") not in (None, held_out)
        self.since = step if self._starts_anew else state.get("compared_since", 0)
        return {"held_out": held_out, "compared_since": self.since}

    def consider(
        self, step: int, value: float | None, model_at: Callable[[int], SavedModel], is_last: bool
    ) -> None:
        """Call on every rank at each step, with the score if that step has one."""
        config, world = self._config, self._world
        if config.best_by != "val_loss":  # some scores are known to the main rank alone
            value = world.gather(value)[0]
            self._has_score |= value is not None
            if is_last and not self._has_score:
                warn(f"no score called {config.best_by} was logged, so --best-by kept no model.")
        if value is None or not world.gather(self._sign * value < self._sign * self._value)[0]:
            return
        model, self._value = model_at(step), value
        if world.is_main:
            self.wait()
            tensors = {name: t.detach().to("cpu", copy=True) for name, t in model.tensors.items()}
            self._writing = self._writer.submit(self._write, replace(model, tensors=tensors), value)

    def wait(self, *, block: bool = True) -> None:
        """Raise the error of the last write, once it has ended."""
        if self._writing is not None and (block or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()

    def _write(self, model: SavedModel, value: float) -> None:
        write_model(model, self._folder / f"{model.step}_{value!r}.safetensors")
        kept = self._kept()
        marks = [*list(list_checkpoints(self._run / "checkpoints"))[-2:], model.step]
        needed = {max((step for step in kept if step <= mark), default=0) for mark in marks}
        for step in kept.keys() - needed:
            kept[step].unlink()
        self._publish()

    def go_back_to(self, step: int) -> None:
        kept = self._kept()
        if kept and max(kept) > step:
            (self._run / BEST_NAME).unlink(missing_ok=True)
        for later in [later for later in kept if later > step]:
            kept.pop(later).unlink()
        self._publish()
        if kept and max(kept) > self.since:
            self._value = float(kept[max(kept)].stem.partition("_")[2])
        if self._starts_anew:
            say("The held-out samples have changed, so the comparison of models starts anew.")
        if self._starts_anew and self._kept():
            self._publish(name := f"best-until-step-{step:08d}.safetensors")
            say(f"The best model so far stays as {self._run / name}.")

    def _kept(self) -> dict[int, Path]:
        paths = self._folder.glob("[0-9]*_*.safetensors")
        return {int(path.stem.partition("_")[0]): path for path in paths}

    def _publish(self, name: str = BEST_NAME) -> None:
        if kept := self._kept():
            with replacing(self._run / name) as aside:
                try:
                    aside.hardlink_to(kept[max(kept)])
                except OSError:  # some file systems have no links
                    shutil.copyfile(kept[max(kept)], aside)
