"""One page on a run, or on several side by side. report.html.jinja has its markup."""

import base64
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from statistics import median

import jinja2

from gencore.files import write_text
from gencore.picture_files import read_captions
from gencore.runs.history import SPEEDS, History
from gencore.runs.logs.charts import Chart
from gencore.runs.logs.table import differing_keys, score_table, shown
from gencore.runs.logs.verdict import verdict
from gencore.settings import dump_yaml, flatten

REFRESH_SECONDS = 30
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
    apart = (*SPEEDS, "val_loss", "train_loss", "val_count")
    settings = [flatten(run.settings) for run in runs]
    differing = [key for key in differing_keys(settings) if key != "run_dir"]
    scores = score_table(runs) if any(run.evaluations() for run in runs) else []
    page = _TEMPLATES.get_template("report.html.jinja").render(
        runs=runs,
        names=_labels(runs),
        logged=logged,
        curves={name: chart for name, chart in charts.items() if name not in apart},
        speeds={name: chart for name, chart in charts.items() if name in SPEEDS},
        scores=[[shown(cell) for cell in row] for row in scores],
        differences=[[key, *(each.get(key, "") for each in settings)] for key in differing],
        refresh=REFRESH_SECONDS if live else None,
        now=time.strftime("%Y-%m-%d %H:%M:%S %Z"),
        dump_yaml=dump_yaml,
        lay_out=Chart,
        samples=_samples,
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


def _samples(run: History, most: int) -> Iterator[tuple[str, list[tuple[int, str]], Sequence[str]]]:
    """For each kind: its newest picture and others back to the first, in base64, and captions."""
    kinds = defaultdict(list)
    for path in (run.folder / "samples").glob("step-*.png"):
        if (match := re.fullmatch(r"step-(\d+)-(.+)", path.stem)) and int(match[1]) <= run.step:
            kinds[match[2]].append((int(match[1]), path))
    for name, pictures in sorted(kinds.items()):
        pictures.sort(reverse=True)
        places = sorted({n * (len(pictures) - 1) // max(most - 1, 1) for n in range(most)})
        chosen = (pictures[place] for place in places)
        encoded = [(step, base64.b64encode(path.read_bytes()).decode()) for step, path in chosen]
        yield name, encoded, read_captions(pictures[0][1])
