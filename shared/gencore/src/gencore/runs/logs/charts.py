"""Line charts as SVG."""

import math
from collections.abc import Callable, Mapping, Sequence
from html import escape
from statistics import fmean

from gencore.runs.history import Point

# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#999999")
_DASHES = ("none", "6 3", "2 2")
_MAX_POINTS = 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 344, 10, 160


def stroke(number: int) -> str:
    """The SVG attributes of the nth line."""
    turn, colour = divmod(number, len(COLOURS))
    return f'stroke="{COLOURS[colour]}" stroke-dasharray="{_DASHES[turn % len(_DASHES)]}"'


def chart(name: str, lines: Mapping[int, Sequence[Point]]) -> str:
    """`lines` by their number, which decides the colour."""
    thinned = {number: _thinned(points) for number, points in lines.items()}
    steps, values = zip(*(point for points in thinned.values() for point in points), strict=True)
    low, high = min(values), max(values)
    is_log = low > 0 and high > 30 * low
    x = _scale(0, max(steps), _LEFT, _RIGHT, float)
    y = _scale(low, high, _BOTTOM, _TOP, math.log if is_log else float)
    parts = []
    for value in _powers(low, high) if is_log else _ticks(low, high):
        parts.append(
            f'<path class="rule" d="M{_LEFT} {y(value):.1f}H{_RIGHT}"/>'
            f'<text x="{_LEFT - 6}" y="{y(value) + 4:.1f}" text-anchor="end">{value:.4g}</text>'
        )
    for step in _ticks(0, max(steps)):
        if step == int(step):
            label = f"{step / 1000:g}k" if step >= 10_000 else f"{step:g}"
            parts.append(f'<text x="{x(step):.1f}" y="178" text-anchor="middle">{label}</text>')
    for number, points in thinned.items():
        places = [(f"{x(step):.1f}", f"{y(value):.1f}") for step, value in points]
        parts.append(f'<polyline {stroke(number)} points="{" ".join(map(",".join, places))}"/>')
        for (step, value), (left, top) in list(zip(points, places, strict=True))[
            0 if len(points) <= 12 else -1 :
        ]:
            parts.append(
                f'<circle cx="{left}" cy="{top}" r="3" fill="{COLOURS[number % len(COLOURS)]}">'
                f"<title>{value:.5g} at step {step:,.0f}</title></circle>"
            )
    latest = f"{next(iter(lines.values()))[-1][1]:.5g}" if len(lines) == 1 else ""
    return (
        f"<figure><figcaption><b>{escape(name)}</b> {latest}"
        f"{' <small>log scale</small>' * is_log}</figcaption>"
        f'<svg class="chart" viewBox="0 0 360 184" role="img" aria-label="{escape(name)} by step">'
        f"{''.join(parts)}</svg></figure>"
    )


def _thinned(points: Sequence[Point]) -> list[Point]:
    stride = math.ceil(len(points) / _MAX_POINTS)
    groups = (zip(*points[i : i + stride], strict=True) for i in range(0, len(points), stride))
    return [(fmean(steps), fmean(values)) for steps, values in groups]


def _scale(
    low: float, high: float, start: float, end: float, warp: Callable[[float], float]
) -> Callable[[float], float]:
    span = warp(high) - warp(low)
    return lambda value: start + (end - start) * ((warp(value) - warp(low)) / span if span else 0.5)


def _ticks(low: float, high: float) -> list[float]:
    """Two to five round numbers in the range."""
    if high - low <= 1e-9 * abs(high):
        return [low]
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5)
    return [n * gap for n in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _powers(low: float, high: float) -> list[float]:
    first, last = math.floor(math.log10(low)), math.floor(math.log10(high))
    factors = (1, 3) if last - first <= 2 else (1,)
    marks = [f * 10.0**power for power in range(first, last + 1) for f in factors]
    return [mark for mark in marks if low <= mark <= high][:: (last - first) // 6 + 1]
