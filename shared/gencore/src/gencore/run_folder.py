"""The names in a run's folder, for the parts that must recognise one. Imports no torch."""

import os
from pathlib import Path

CONFIG_NAME, METRICS_NAME, SKIPPED_NAME = "config.yaml", "metrics.jsonl", "skipped.jsonl"
MODEL_NAME, REPORT_NAME, PLAN_NAME = "model.safetensors", "report.html", "plan.json"
BEST_NAME, EVALUATIONS_NAME = "best.safetensors", "evaluations.jsonl"
SAMPLE_LIST_NAME, CLOCK_NAME = "sample-list.npz", ".clock.json"
FOLDERS = ("checkpoints", "averages", "samples", "cache")
WRITTEN = (
    CONFIG_NAME,
    METRICS_NAME,
    SKIPPED_NAME,
    REPORT_NAME,
    MODEL_NAME,
    BEST_NAME,
    EVALUATIONS_NAME,
    SAMPLE_LIST_NAME,
)
WRITTEN_BY_STEP = ("averages/step-????????.safetensors", "samples/step-????????-*.png")


def is_run(folder: Path) -> bool:
    return (folder / CONFIG_NAME).is_file() and (folder / METRICS_NAME).is_file()


def run_that_owns(path: Path) -> Path | None:
    """The run that writes this file, or will."""
    path = Path(os.path.realpath(path.parent), path.name)
    for folder in filter(is_run, path.parents):
        inner = path.relative_to(folder)
        if inner.parts[0] in (*WRITTEN, PLAN_NAME, CLOCK_NAME, "checkpoints", "cache"):
            return folder
        if any(map(inner.match, WRITTEN_BY_STEP)):
            return folder
    return None
