"""What the held-out loss says: whether the run was still improving, or has overfitted."""

from enum import Enum

from gencore.runs.history import History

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
        f"The run has stopped improving: val_loss has been {last:.4g} since step {level_since:,}."
    )
