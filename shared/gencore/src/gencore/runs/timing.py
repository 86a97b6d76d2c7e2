"""How long steps take, for the time budget and the dry run."""

import time
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch

from gencore.runs.run import Run


def seconds_of(work: Callable[[int], object], step: int, run: Run[Any]) -> float:
    start = time.perf_counter()
    work(step)
    torch.zeros((), device=run.world.device).item()  # waits for an accelerator
    return time.perf_counter() - start


def time_steps(
    run: Run[Any], take_step: Callable[[int], None], is_enough: Callable[[int, float], bool]
) -> tuple[float, float]:
    """The seconds of a first step, which pays for compiling and allocating, and of a usual one.

    Steps are taken until `is_enough(count, seconds)` holds for those after the first. They come
    from all over the run, since a step's cost may change as it goes on.
    """
    left = range(run.done + 1, max(run.config.max_steps, run.done + 1) + 1)
    laps: list[float] = []
    while not (laps and run.world.any(is_enough(len(laps) - 1, sum(laps[1:])))):
        step = left[-1 - int(0.618 * len(laps) % 1 * len(left))]
        laps.append(seconds_of(take_step, step, run))
        run.check_health()
    # Allocators and caches settle during the first steps.
    return laps[0], fmean(laps[1 + (len(laps) - 1) // 5 :] or laps)
