"""What to do next with a run, and the command for it. Neither says where the run is on a disk."""

import shlex
from pathlib import Path

from gencore import installed
from gencore.run_folder import BEST_NAME, CONFIG_NAME
from gencore.runs.history import History
from gencore.runs.logs.verdict import Trend, judge


def next_step(run: History, is_training: bool) -> tuple[str, str]:
    """A sentence and a command."""
    if run.step < run.settings["max_steps"]:
        if is_training:
            return "Wait for it, or stop it with Ctrl-C and go on later with:", resuming(run)
        return "Go on from its last checkpoint with:", resuming(run)
    trend, _ = judge(run)
    if trend is Trend.IMPROVING:
        longer = _command(run, "train", "--max-steps", str(2 * run.settings["max_steps"]))
        return "It was still improving, so train it for as long again with:", longer
    if trend is Trend.WORSE and (run.folder / BEST_NAME).exists():
        best = _command(run, "export", "--out", "best/", model=BEST_NAME)
        return "It has done worse on held-out data since its best step, so keep that with:", best
    package = installed.distribution(run.package)
    if package and f"{run.package}-eval" in package.entry_points.names and not run.evaluations():
        return "Score it, which adds the scores to this page, with:", _command(run, "eval")
    return "Export it, to use or to share, with:", _command(run, "export", "--out", "model/")


def resuming(run: History) -> str:
    return _command(run, "train")


def _command(run: History, verb: str, *flags: str, model: str = "") -> str:
    """A short name such as runs/photos is given as it was typed. Any other would be a leak."""
    place = Path(run.settings.get("run_dir", ""))
    is_named = 0 < len(place.parts) <= 2 and run.folder.parts[-len(place.parts) :] == place.parts
    place = place if is_named and not place.is_absolute() else Path()
    inputs = ["--config", place / CONFIG_NAME, "--run-dir", place]
    words = [f"{run.package}-{verb}", *(inputs if verb == "train" else [place / model]), *flags]
    return shlex.join(map(str, words)) + ("" if place.parts else "  # in the run's folder")
