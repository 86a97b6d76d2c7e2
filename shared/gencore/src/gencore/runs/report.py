"""report.html: a run's curves, samples and settings in one page that needs no network."""

import base64
import math
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from html import escape
from pathlib import Path
from statistics import fmean

from gencore.files import decode_text, write_text
from gencore.runs.log import read_metrics

Point = tuple[float, float]

REPORT_NAME = "report.html"
_MAX_POINTS, _MAX_PICTURES = 400, 6
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 350, 10, 150

_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
:root {{ color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }}
body {{ max-width: 75rem; margin: 2rem auto; padding: 0 1rem }}
section {{ display: flex; flex-wrap: wrap; gap: 1.2rem }}
figure {{ margin: 0; max-width: 100% }}
img {{ max-width: min(100%, 36rem) }}
svg {{ width: 360px; font-size: 11px; fill: currentColor }}
pre {{ padding: .8rem; background: #8882; white-space: pre-wrap; overflow-wrap: anywhere }}
</style></head><body>
<h1>{title}</h1><p>{progress}</p>
<h2>Curves</h2><section>{curves}</section>
<h2>Samples</h2><section>{pictures}</section>
<h2>To resume</h2><pre>{command}</pre>
<h2>Settings</h2><pre>{settings}</pre>
</body></html>
"""


def write_report(folder: Path, package: str, max_steps: int) -> None:
    series: dict[str, list[Point]] = defaultdict(list)
    for _, row in read_metrics(folder):
        for name, value in row.items():
            if isinstance(value, int | float):
                series[name].append((row["step"], value))
    steps = series.pop("step", [(0, 0)])
    place = folder.resolve()
    command = [f"{package}-train", "--config", str(place / "config.yaml"), "--run-dir", str(place)]
    page = _PAGE.format(
        title=escape(f"{package}: {place.name}"),
        progress=f"Step {steps[-1][0]:,} of {max_steps:,}.",
        curves="".join(_chart(name, points) for name, points in series.items()),
        pictures="".join(map(_figure, _chosen_pictures(folder / "samples"))) or "None yet.",
        command=escape(shlex.join(command)),
        settings=escape(decode_text((folder / "config.yaml").read_bytes())),
    )
    write_text(folder / REPORT_NAME, page)


def _chart(name: str, points: Sequence[Point]) -> str:
    latest = points[-1][1]
    stride = math.ceil(len(points) / _MAX_POINTS)
    groups = (zip(*points[i : i + stride], strict=True) for i in range(0, len(points), stride))
    steps, values = zip(*((fmean(xs), fmean(ys)) for xs, ys in groups), strict=True)
    low, high = min(values), max(values)
    is_log = low > 0 and high > 20 * low
    heights = [math.log(value) for value in values] if is_log else values
    xs, ys = _spread(steps, _LEFT, _RIGHT), _spread(heights, _BOTTOM, _TOP)
    line = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
    return (
        f"<figure><figcaption><b>{escape(name)}</b> {latest:.5g}{' (log scale)' * is_log}"
        f'</figcaption><svg viewBox="0 0 360 170" role="img" aria-label="{escape(name)} by step">'
        f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="#888"/>'
        f'<polyline points="{line}" fill="none" stroke="#2b7bd6" stroke-width="1.5"/>'
        f'<circle cx="{xs[-1]:.1f}" cy="{ys[-1]:.1f}" r="3" fill="#2b7bd6"/>'
        f'<g text-anchor="end"><text x="{_LEFT - 5}" y="{_TOP + 6}">{high:.4g}</text>'
        f'<text x="{_LEFT - 5}" y="{_BOTTOM}">{low:.4g}</text>'
        f'<text x="{_RIGHT}" y="165">{steps[-1]:,.0f}</text></g>'
        f'<text x="{_LEFT}" y="165">{steps[0]:,.0f}</text></svg></figure>'
    )


def _spread(values: Sequence[float], start: float, end: float) -> list[float]:
    low, span = min(values), max(values) - min(values)
    return [start + (end - start) * ((value - low) / span if span else 0.5) for value in values]


def _chosen_pictures(folder: Path) -> list[tuple[int, str, Path]]:
    """Of each kind of picture a few, evenly spaced, newest first."""
    by_name = defaultdict(list)
    for path in folder.glob("step-*.png"):
        if match := re.fullmatch(r"step-(\d+)-(.+)", path.stem):
            by_name[match[2]].append((int(match[1]), match[2], path))
    return [
        picture
        for _, pictures in sorted(by_name.items())
        for picture in sorted(pictures, reverse=True)[:: math.ceil(len(pictures) / _MAX_PICTURES)]
    ]


def _figure(picture: tuple[int, str, Path]) -> str:
    step, name, path = picture
    caption = escape(f"{name}, step {step:,}")
    data = base64.b64encode(path.read_bytes()).decode()
    return (
        f"<figure><figcaption>{caption}</figcaption>"
        f'<img alt="{caption}" src="data:image/png;base64,{data}"></figure>'
    )
