"""One page on a run, or on several side by side. It has no scripts and needs no network."""

import base64
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from html import escape
from pathlib import Path
from statistics import median
from typing import Any

from gencore.files import write_text
from gencore.picture_files import read_captions
from gencore.runs.history import SPEEDS, History
from gencore.runs.logs.charts import chart, stroke
from gencore.runs.logs.table import score_table, shown
from gencore.runs.logs.verdict import verdict
from gencore.settings import dump_yaml, flatten

REFRESH_SECONDS = 30
_GENERATOR = '<meta name="generator" content="gencore">'
_MAX_PICTURES = 6

_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">{generator}{refresh}
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
:root {{ color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }}
body {{ max-width: 75rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }}
h2 {{ margin-top: 2.2rem; border-bottom: 1px solid #8884 }}
small, .quiet {{ opacity: .7 }}
.row {{ display: flex; flex-wrap: wrap; gap: 1.2rem }}
.wide {{ overflow-x: auto }}
figure {{ margin: 0; max-width: 100% }}
img {{ max-width: min(100%, 36rem) }}
.chart {{ width: 360px; max-width: 100%; font-size: 11px; fill: currentColor }}
.chart polyline {{ fill: none; stroke-width: 1.5 }}
.rule {{ stroke: #8884 }}
table {{ border-collapse: collapse; margin: .6rem 0; font-variant-numeric: tabular-nums }}
th, td {{ padding: .2rem 1.4rem .2rem 0; text-align: left; vertical-align: top; min-width: 6rem }}
tr + tr {{ border-top: 1px solid #8883 }}
pre {{ padding: .8rem; background: #8882; white-space: pre-wrap }}
</style></head><body>
<h1>{title}</h1>
{body}
<p class="quiet">Written {now}.</p>
</body></html>
"""


def write_report(runs: Sequence[History], path: Path, *, live: bool = False) -> None:
    """A `live` page reloads itself."""
    names = _labels(runs)
    is_one = len(runs) == 1
    apart = (*SPEEDS, "val_loss", "train_loss", "val_count")
    curves = dict.fromkeys(name for run in runs for name in run.series if name not in apart)
    sections = {
        "": _progress(runs[0], live) if is_one else _overview(runs, names),
        "Scores over seeds": _scores(runs),
        "Held-out loss": _for_each(names, list(map(_held_out, runs)))
        * any("val_loss" in run.series for run in runs),
        "Loss and metrics": _charts(runs, curves),
        "Samples": _for_each(
            names, [_samples(run, _MAX_PICTURES if is_one else 1) for run in runs]
        ),
        "Throughput": _charts(runs, SPEEDS),
        "Skipped data": _for_each(names, list(map(_skipped, runs))),
        "To resume": "".join(f"<pre>{escape(run.resume_command())}</pre>" for run in runs),
        "Settings": _settings(runs[0]) if is_one else _differing_settings(runs, names),
    }
    page = _PAGE.format(
        generator=_GENERATOR,
        refresh=f'<meta http-equiv="refresh" content="{REFRESH_SECONDS}">' * live,
        title=escape(f"{runs[0].package}: {names[0]}" if is_one else f"{len(runs)} runs"),
        body="\n".join(
            f"<h2>{name}</h2>" * bool(name) + html for name, html in sections.items() if html
        ),
        now=time.strftime("%Y-%m-%d %H:%M:%S %Z"),
    )
    write_text(path, page)


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _GENERATOR.encode() in file.read(200)


def _labels(runs: Sequence[History]) -> list[str]:
    """The shortest ends of the paths that tell the runs apart."""
    for length in range(1, max(len(run.folder.parts) for run in runs) + 1):
        labels = [str(Path(*run.folder.parts[-length:])) for run in runs]
        if len(set(labels)) == len(runs):
            break
    return labels


def _progress(run: History, live: bool) -> str:
    left = run.settings["max_steps"] - run.step
    state = "Finished." if left <= 0 else "Training." if live else "Not finished."
    if left > 0 and (
        speeds := [speed for _, speed in run.series.get(SPEEDS[0], [])[-10:] if speed]
    ):
        seconds = left * run.settings["global_batch_size"] / median(speeds)
        state += f" About {timedelta(seconds=round(seconds))} to go."
    return f"<p>Step {run.step:,} of {run.settings['max_steps']:,}.</p><p>{state}</p>"


def _overview(runs: Sequence[History], names: Sequence[str]) -> str:
    keys = "".join(f"<th>{_key(n)} {escape(name)}</th>" for n, name in enumerate(names))
    rows = [
        ["package", *(run.package for run in runs)],
        ["step", *(f"{run.step:,} of {run.settings['max_steps']:,}" for run in runs)],
    ]
    latest = [run.latest() for run in runs]
    for name in dict.fromkeys(name for values in latest for name in values):
        rows.append([name, *(f"{v[name][1]:.5g}" if name in v else "" for v in latest)])
    return _table(rows, f"<tr><th></th>{keys}</tr>")


def _scores(runs: Sequence[History]) -> str:
    if not any(run.evaluations() for run in runs):
        return ""
    header, *rows = ([shown(cell) for cell in row] for row in score_table(runs))
    return _table(rows, f"<tr>{''.join(f'<th>{escape(title)}</th>' for title in header)}</tr>")


def _held_out(run: History) -> str:
    kinds = {"val_loss": "held-out samples", "train_loss": "as many training samples"}
    lines = {n: run.series[name] for n, name in enumerate(kinds) if name in run.series}
    if not lines:
        return "<p>Not measured.</p>"
    keys = " ".join(f"{_key(n)} {name}: {what}." for n, (name, what) in enumerate(kinds.items()))
    return f"<p>{verdict(run)}</p>{chart('val_loss', lines)}<p>{keys}</p>"


def _key(number: int) -> str:
    return (
        f'<svg width="24" height="10"><path d="M0 5H24" stroke-width="3" {stroke(number)}/></svg>'
    )


def _charts(runs: Sequence[History], names: Iterable[str]) -> str:
    charts = [
        chart(name, lines)
        for name in names
        if (lines := {n: run.series[name] for n, run in enumerate(runs) if name in run.series})
    ]
    return f'<div class="row">{"".join(charts)}</div>' if charts else "<p>Nothing logged yet.</p>"


def _for_each(names: Sequence[str], parts: Sequence[str]) -> str:
    if len(names) == 1:
        return parts[0]
    pairs = zip(names, parts, strict=True)
    return '<div class="row">{}</div>'.format(
        "".join(f"<div><h3>{escape(name)}</h3>{part}</div>" for name, part in pairs)
    )


def _samples(run: History, most: int) -> str:
    """Of each kind of picture the newest, then others evenly back to the first."""
    kinds = defaultdict(list)
    for path in (run.folder / "samples").glob("step-*.png"):
        if (match := re.fullmatch(r"step-(\d+)-(.+)", path.stem)) and int(match[1]) <= run.step:
            kinds[match[2]].append((int(match[1]), path))
    html = ""
    for name, pictures in sorted(kinds.items()):
        pictures.sort(reverse=True)
        places = sorted({n * (len(pictures) - 1) // max(most - 1, 1) for n in range(most)})
        html += f'<div class="row">{"".join(_figure(name, *pictures[n]) for n in places)}</div>'
        if captions := read_captions(pictures[0][1]):
            items = "".join(f"<li>{escape(caption)}</li>" for caption in captions)
            html += f"<details><summary>Captions, by row</summary><ol>{items}</ol></details>"
    return html or "<p>None yet.</p>"


def _figure(name: str, step: int, path: Path) -> str:
    caption = escape(f"{name}, step {step:,}")
    data = base64.b64encode(path.read_bytes()).decode()
    return (
        f"<figure><figcaption>{caption}</figcaption>"
        f'<img alt="{caption}" src="data:image/png;base64,{data}"></figure>'
    )


def _skipped(run: History) -> str:
    counts = [[name.replace("_", " "), f"{n:,}"] for name, n in run.counts.items() if n]
    if not counts and not run.skipped:
        return "<p>Nothing.</p>"
    header = "<tr><th>The first of them</th><th>Why</th></tr>" if run.skipped else ""
    return _table(counts) + _table(run.skipped.items(), header)


def _settings(run: History) -> str:
    return f"<pre>{escape(dump_yaml({**run.settings, 'versions': run.versions}))}</pre>"


def _differing_settings(runs: Sequence[History], names: Sequence[str]) -> str:
    flat: list[Mapping[str, Any]] = [flatten(run.settings) for run in runs]
    keys = dict.fromkeys(key for settings in flat for key in settings if key != "run_dir")
    # Among the runs that have it: the settings of one package alone would bury the rest.
    shared = [key for key in keys if len({str(s[key]) for s in flat if key in s}) > 1]
    rows = [[key, *(str(settings.get(key, "")) for settings in flat)] for key in shared]
    header = "".join(f"<th>{escape(name)}</th>" for name in ("Where they differ", *names))
    whole = "".join(
        f"<details><summary>All settings of {escape(name)}</summary>{_settings(run)}</details>"
        for name, run in zip(names, runs, strict=True)
    )
    return (_table(rows, f"<tr>{header}</tr>") if rows else "<p>No setting differs.</p>") + whole


def _table(rows: Iterable[Sequence[str]], header: str = "") -> str:
    cells = ("".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows)
    body = "".join(f"<tr>{row}</tr>" for row in cells)
    return f'<div class="wide"><table>{header}{body}</table></div>'
