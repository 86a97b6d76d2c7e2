"""One page on a run, or on several side by side. report.html.jinja has its markup."""

import base64
import math
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from statistics import median
from typing import Any

import jinja2

from gencore.console import warn
from gencore.errors import UserError
from gencore.files import write_text
from gencore.picture_files import is_shareable, is_transparent, read_captions
from gencore.run_folder import REPORT_NAME
from gencore.runs.history import SPEEDS, History, note_skipped
from gencore.runs.logs.charts import Chart
from gencore.runs.logs.table import differing_keys, score_table, shown
from gencore.runs.logs.verdict import next_step, resuming, verdict
from gencore.secrets import shareable
from gencore.settings import dump_yaml, flatten

REFRESH_SECONDS = 30
# Drawn in a section of their own, or no measure of the model.
_APART = {*SPEEDS, "val_loss", "train_loss", "val_since"}
_APART |= {"val_count", "sample_count", "reference_count"}
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_report(runs: Sequence[History], path: Path, *, live: bool = False) -> None:
    """A `live` page reloads itself."""
    logged = dict.fromkeys(name for run in runs for name in run.series)
    charts = {name: Chart([run.series.get(name) for run in runs]) for name in logged}
    settings = [flatten(run.settings) for run in runs]
    differing = shareable({k: [s.get(k, "") for s in settings] for k in differing_keys(settings)})
    scores = score_table(runs) if runs[1:] and any(run.evaluations() for run in runs) else []
    # Of repeats, the last counts.
    evaluations = {str([e.get("step"), e["how"]]): e for e in runs[0].evaluations()}
    page = _TEMPLATES.get_template("report.html.jinja").render(
        runs=runs,
        names=_labels(runs),
        logged=logged,
        curves={name: chart for name, chart in charts.items() if name not in _APART},
        speeds={name: chart for name, chart in charts.items() if name in SPEEDS},
        scores=[[shown(cell) for cell in row] for row in scores],
        differences=[[key, *values] for key, values in differing.items()],
        evaluations=list(evaluations.values())[::-1],
        nonce=secrets.token_hex(),
        refresh=REFRESH_SECONDS if live else None,
        now=time.strftime("%Y-%m-%d %H:%M:%S %Z"),
        dump_yaml=dump_yaml,
        lay_out=Chart,
        next_step=next_step,
        resuming=resuming,
        samples=_samples,
        shareable=shareable,
        shown=shown,
        time_left=_time_left,
        verdict=verdict,
    )
    write_text(path, page)


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b'<meta name="generator" content="gencore">' in file.read(200)


def is_live(path: Path) -> bool:
    with path.open("rb") as file:
        return b'<meta http-equiv="refresh"' in file.read(200)


def _labels(runs: Sequence[History]) -> list[str]:
    """The shortest ends of the paths that tell the runs apart."""
    for length in range(1, max(len(run.folder.parts) for run in runs) + 1):
        labels = [str(Path(*run.folder.parts[-length:])) for run in runs]
        if len(set(labels)) == len(runs):
            break
    return labels


def _time_left(run: History) -> timedelta | None:
    samples = (run.settings["max_steps"] - run.step) * run.settings["global_batch_size"]
    speeds = [speed for _, speed in run.series.get(SPEEDS[0], [])[-10:] if speed]
    return timedelta(seconds=round(samples / median(speeds))) if samples > 0 and speeds else None


def _samples(run: History, most: int) -> tuple[list[tuple[str, Any, list[str]]], list[str]]:
    """Each kind's name, its pictures by step in base64, and its captions; and the kinds withheld.

    The pictures are the newest, and others evenly back to the first.
    """
    shares_data = run.settings.get("share_data") or run.settings.get("data") is None
    kinds = defaultdict(list)
    for path in sorted((run.folder / "samples").glob("step-*.png"), reverse=True):
        if (match := re.fullmatch(r"step-(\d+)-(.+)", path.stem)) and int(match[1]) <= run.step:
            kinds[match[2]].append((int(match[1]), path))
    found, withheld = [], []
    for name, pictures in sorted(kinds.items()):
        places = sorted({n * (len(pictures) - 1) // max(most - 1, 1) for n in range(most)})
        chosen = [pictures[n] for n in places if shares_data or is_shareable(pictures[n][1])]
        encoded = [
            (step, base64.b64encode(path.read_bytes()).decode(), is_transparent(path))
            for step, path in chosen
        ]
        if chosen:
            found.append((name, encoded[::-1], read_captions(chosen[0][1])))
        else:
            withheld.append(name)
    return found, withheld


class LiveReport:
    def __init__(self, folder: Path, *, enabled: bool) -> None:
        self._folder, self._enabled = folder, enabled
        self._next = -math.inf
        self.verdict = ""
        """What the held-out loss says of the run, as of the last page."""

    def close(self, skipped: Mapping[str, str]) -> None:
        self.refresh(skipped, last=True)
        self._enabled = False

    def refresh(self, skipped: Mapping[str, str] | None = None, *, last: bool = False) -> None:
        """Rewrite the page if it is time. Without `skipped`, the job has yet to take a step."""
        start = time.monotonic()
        if not self._enabled or (start < self._next and not last):
            return
        try:
            note_skipped(self._folder, skipped or {})
            history = History.read(self._folder, quiet=True, thinned=True)
            self.verdict = verdict(history)
            write_report([history], self._folder / REPORT_NAME, live=not last)
        except (OSError, UserError) as error:
            warn(f"could not write {REPORT_NAME}: {getattr(error, 'strerror', error)}.")
        if skipped is not None:
            # Spend at most 1% of the time on it, however long the log.
            self._next = start + max(REFRESH_SECONDS, 100 * (time.monotonic() - start))


def update_report(folder: Path) -> None:
    """From outside the training job, after a new evaluation. Someone else's file stays."""
    path = folder / REPORT_NAME
    if not path.exists() or is_report(path):
        history = History.read(folder, quiet=True, thinned=True)
        write_report([history], path, live=path.exists() and is_live(path))
