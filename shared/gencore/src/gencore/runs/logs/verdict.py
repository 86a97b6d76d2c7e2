"""What a run's log says: whether it was still improving or has overfitted, and what to do next."""

import shlex
from enum import Enum
from pathlib import Path

from gencore import installed
from gencore.run_folder import BEST_NAME, CONFIG_NAME
from gencore.runs.history import History
from gencore.settings import RunConfig

_FEWEST_SAMPLES = 16
_CHANGE = 0.005  # a smaller share of the loss counts as none


Trend = Enum("Trend", "IMPROVING LEVEL WORSE UNKNOWN")


def verdict(run: History) -> str:
    """A sentence, or nothing if no held-out loss was logged."""
    return judge(run)[1]


def judge(run: History) -> tuple[Trend, str]:
    since = run.series.get("val_since", [(0, 0)])[-1][1]  # before it, other samples were held out
    if not (curve := [point for point in run.series.get("val_loss", ()) if point[0] > since]):
        return Trend.UNKNOWN, ""
    if (count := run.series.get("val_count", [(0, 0)])[-1][1]) < _FEWEST_SAMPLES:
        return Trend.UNKNOWN, (
            f"With only {count:.0f} held-out sample(s), one cannot tell whether the run was still "
            "improving or has overfitted. Give more with --val-data or --val-share."
        )
    if len(curve) < 3:
        return (
            Trend.UNKNOWN,
            "val_loss was measured too seldom to tell its trend. Lower --eval-every.",
        )
    (best_step, best), (last_step, last) = min(curve, key=lambda point: point[1]), curve[-1]
    trained = dict(run.series.get("train_loss", ()))
    if last - best > _CHANGE * abs(best):
        fits_better = trained.get(last_step, 0) < trained.get(best_step, 0)
        return Trend.WORSE, (
            f"The run has {'overfitted' if fits_better else 'become worse'} since step "
            f"{best_step:,}: val_loss rose from {best:.4g} to {last:.4g}, and the loss on training "
            f"samples {'fell' if fits_better else 'did not fall'}."
        )
    level_since = next(step for step, value in curve if value - best <= _CHANGE * abs(best))
    if level_since - since > 0.75 * (last_step - since):
        return Trend.IMPROVING, (
            f"The run was still improving at step {last_step:,}: val_loss fell to {last:.4g}."
        )
    return Trend.LEVEL, (
        f"The run has stopped improving by much: val_loss has been within {_CHANGE:.1%} of "
        f"{best:.4g} since step {level_since:,}."
    )


def next_step(run: History, is_training: bool) -> tuple[str, str]:
    """A sentence and a command."""
    if run.step < run.settings["max_steps"]:
        if is_training:
            return "Wait for it, or stop it with Ctrl-C and go on later with:", resuming(run)
        return "Go on from its last checkpoint with:", resuming(run)
    trend, _ = judge(run)
    if trend is Trend.IMPROVING:
        length = ["--max-steps", str(2 * run.settings["max_steps"])]
        if budget := run.settings.get("time_budget"):
            minutes = 2 * RunConfig(time_budget=budget).budget_seconds() / 60
            length = ["--time-budget", f"{minutes:.10g}m"]
        longer = _command(run, "train", *length)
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
