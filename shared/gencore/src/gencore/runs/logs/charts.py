"""Where the points and ticks of a line chart go. chart.svg.jinja draws them."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean

from gencore.runs.history import Point

_MAX_POINTS = 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 344, 10, 160


class Chart:
    def __init__(self, lines: Sequence[Sequence[Point] | None]) -> None:
        """A line's place decides its colour, so one that a run lacks is None."""
        given = {number: points for number, points in enumerate(lines) if points}
        self.latest = next(iter(given.values()))[-1][1] if len(given) == 1 else None
        self.lines = {number: _thinned(points) for number, points in given.items()}
        steps, values = zip(*(point for line in self.lines.values() for point in line), strict=True)
        low, high = min(values), max(values)
        self.is_log = low > 0 and high > 30 * low
        self.x = _scale(0, max(steps), _LEFT, _RIGHT, float)
        self.y = _scale(low, high, _BOTTOM, _TOP, math.log if self.is_log else float)
        self.step_ticks = _ticks(0, max(steps))
        self.value_ticks = _powers(low, high) if self.is_log else _ticks(low, high)


def _thinned(points: Sequence[Point]) -> list[Point]:
    stride = math.ceil(len(points) / _MAX_POINTS)
    groups = (zip(*points[i : i + stride], strict=True) for i in range(0, len(points), stride))
    return [(fmean(steps), fmean(values)) for steps, values in groups]


def _scale(
    low: float, high: float, start: float, end: float, warp: Callable[[float], float]
) -> Callable[[float], float]:
    span, size = warp(high) - warp(low), end - start
    return lambda at: round(start + size * ((warp(at) - warp(low)) / span if span else 0.5), 1)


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
