"""Timing some steps, which the time budget does too, and what `--dry-run` judges from them."""

import itertools
import math
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import nn

from gencore.console import printable, size_text, warn
from gencore.processes.devices import peak_process_bytes
from gencore.runs.checkpoints.format import split_tensors
from gencore.runs.checkpoints.rotation import Stateful
from gencore.runs.claiming import nearest_existing
from gencore.runs.run import Run

_TIMED_SECONDS, _TIMED_STEPS = 2, 20


def seconds_of(work: Callable[[int], object], steps: Iterable[int], run: Run[Any]) -> float:
    start = time.perf_counter()
    for step in steps:
        work(step)
    torch.zeros((), device=run.world.device).item()  # waits for an accelerator
    return time.perf_counter() - start


def time_steps(
    run: Run[Any], take_step: Callable[[int], None], is_enough: Callable[[int, float], bool]
) -> tuple[float, float]:
    """The seconds of a first step, which pays for compiling and allocating, and of a usual one.

    Steps are taken until `is_enough(count, seconds)` holds for those after the first. They come
    from all over the run, since a step's cost may change as it goes on. They are timed in growing
    groups, within which the loader works ahead of an accelerator as it does in training.
    """
    left = range(run.done + 1, max(run.config.max_steps, run.done + 1) + 1)
    steps = (left[-1 - int(0.618 * number % 1 * len(left))] for number in itertools.count())
    laps: list[float] = []
    while not (laps and run.world.any(is_enough(len(laps) - 1, sum(laps[1:])))):
        count = max(len(laps) // 3, 1)
        laps += [seconds_of(take_step, itertools.islice(steps, count), run) / count] * count
        run.check_health()
    # Allocators and caches settle during the first steps.
    return laps[0], fmean(laps[1 + (len(laps) - 1) // 5 :] or laps)


def dry_run(run: Run[Any], take_step: Callable[[int], None]) -> Path:
    """Print the run's size, time and disk use. Call on every rank, after `run.resume`."""
    lines = {"time": _time_text(run, take_step)}
    sizes = {name: bytes_of(part) for name, part in run.parts.items()}
    on_device = torch.cuda.max_memory_reserved() if run.world.kind == "cuda" else 0
    on_device, on_host = max(run.world.gather((on_device, peak_process_bytes())))
    if run.world.is_main:
        memory = f"{size_text(on_device)} on each GPU, " * bool(on_device)
        memory += f"{size_text(on_host)} in each process, before a checkpoint's copy"
        lines = {"parameters": _parameters(run.parts), "memory": memory, **lines}
        lines["disk"] = _disk_text(run, sizes)
        print(printable("\n".join(f"{name:11} {text}" for name, text in lines.items())))
    return run.home


def _time_text(run: Run[Any], take_step: Callable[[int], None]) -> str:
    steps = run.config.max_steps - run.done
    if steps < 1:
        return "none: every step is done"
    most = min(_TIMED_STEPS, steps - 1)
    first, each = time_steps(run, take_step, lambda n, took: n >= most or took > _TIMED_SECONDS)
    total = timedelta(seconds=math.ceil(first + (steps - 1) * each))
    text = f"{total} for {steps:,} steps of {each:.3g} s"
    text += f" ({run.config.global_batch_size / each:,.1f} samples/s), without sampling"
    if run.cache_seconds:
        text += f"; before that {timedelta(seconds=math.ceil(run.cache_seconds))} to encode"
    return text


def _disk_text(run: Run[Any], sizes: Mapping[str, int]) -> str:
    config, disk = run.config, nearest_existing(run.home)
    saves = math.ceil(config.max_steps / config.save_every)
    # One more than are kept, since the old one goes only when the new one is whole.
    held = min(saves, config.keep_last + 1) if config.keep_last else saves
    held += config.keep_every and config.max_steps // config.keep_every
    snapshots = math.ceil(config.max_steps / config.snapshot_interval())
    needs = {
        f"{held} checkpoint(s)": held * sum(sizes.values()),
        "the model": sum(sizes[name] for name in run.exported),
        f"{snapshots} snapshot(s)": snapshots * sizes.get("post_hoc", 0) / 2,  # in float16
        "the cache": run.cache_bytes,
    }
    total, free = sum(needs.values()), shutil.disk_usage(disk).free
    if total > free:
        warn(f"the run needs {size_text(total)}, and {disk} has {size_text(free)} free.")
    shares = ", ".join(f"{size_text(size)} for {what}" for what, size in needs.items() if size)
    return f"{size_text(total)} of {size_text(free)} free: {shares}"


def _parameters(parts: Mapping[str, Stateful]) -> str:
    modules = {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
    counts = {name: sum(p.numel() for p in part.parameters()) for name, part in modules.items()}
    return ", ".join(f"{count:,} ({name})" for name, count in counts.items() if count)


def bytes_of(part: Stateful) -> int:
    _, tensors = split_tensors(part.state_dict())
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
