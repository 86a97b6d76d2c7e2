"""`--dry-run`: what a run would take, judged from a few steps in a temporary folder."""

import math
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from statistics import fmean

import torch
from torch import nn

from gencore.console import printable, size_text, warn
from gencore.data.formats.selection import IndexedSelection
from gencore.data.source import IndexedSource
from gencore.errors import UserError
from gencore.processes import World
from gencore.processes.devices import peak_process_bytes
from gencore.runs.checkpoints.format import split_tensors
from gencore.runs.checkpoints.rotation import Stateful
from gencore.settings import RunConfig
from gencore.settings.data_options import DataOptions

# The first step pays for compiling and allocating, so a few more are timed.
_TIMED_SECONDS, _TIMED_STEPS = 2, 20
_CACHED_SAMPLES = 64


class DryRun:
    def __init__(self, home: Path, world: World) -> None:
        """`home` is where the real run would go."""
        self._home, self._world, self._seconds = home, world, list[float]()
        self.has_all_data = True
        self._cache_seconds = self._cache_bytes = 0.0
        self._disk = next(path for path in (home, *home.absolute().parents) if path.exists())
        if not (self._disk.is_dir() and os.access(self._disk, os.W_OK | os.X_OK)):
            raise UserError(f"Cannot write a run in {self._disk}. Choose another --run-dir.")

    @contextmanager
    def caching(
        self, source: IndexedSource, folder: Path
    ) -> Iterator[tuple[Path, World, IndexedSource]]:
        """Each rank encodes a few samples into its `folder`; the rest are estimated from them."""
        self.has_all_data = False
        few = IndexedSelection(source, source.name, DataOptions(max_samples=_CACHED_SAMPLES), ())
        start, times = time.perf_counter(), len(source) / len(few)
        yield folder, self._world.alone(), few
        self._cache_seconds = times * (time.perf_counter() - start) / self._world.size
        self._cache_bytes = times * sum(path.stat().st_size for path in folder.glob("part-*/*"))

    def timing(self, steps: range) -> Iterator[int]:
        for step in steps:
            yield from self._timed(step)
            timed = self._seconds[1:]
            if self._world.any(len(timed) >= _TIMED_STEPS or sum(timed) > _TIMED_SECONDS):
                return

    def is_due(self, every: int) -> bool:
        """Previews and scores are left out."""
        return False

    def _timed(self, step: int) -> Iterator[int]:
        start = time.perf_counter()
        yield step
        torch.zeros((), device=self._world.device).item()  # waits for an accelerator
        self._seconds.append(time.perf_counter() - start)

    def summarise(
        self, config: RunConfig, parts: Mapping[str, Stateful], export: Mapping[str, str], done: int
    ) -> None:
        """Print the findings. Call on every rank."""
        sizes = {name: _bytes_of(part) for name, part in parts.items()}
        memory = max(self._world.gather(self._memory()))
        if not self._world.is_main:
            return
        lines = {"parameters": _parameters(parts), "memory": self._memory_text(*memory)}
        lines["time"] = self._time_text(config, max(config.max_steps - done, 0))
        lines["disk"] = self._disk_text(config, sizes, export)
        print(printable("\n".join(f"{name:11} {text}" for name, text in lines.items())))

    def _memory(self) -> tuple[int, int]:
        device = torch.cuda.max_memory_reserved() if self._world.kind == "cuda" else 0
        return device, peak_process_bytes()

    def _memory_text(self, device: int, host: int) -> str:
        on_device = f"{size_text(device)} on each GPU, " * bool(device)
        return f"{on_device}{size_text(host)} in each process, before a checkpoint's copy"

    def _time_text(self, config: RunConfig, steps: int) -> str:
        if not self._seconds:
            return "none: every step is done"
        each = fmean(self._seconds[1:] or self._seconds)
        total = timedelta(seconds=math.ceil(self._seconds[0] + (steps - 1) * each))
        text = f"{total} for {steps:,} steps of {each:.3g} s"
        text += f" ({config.global_batch_size / each:,.1f} samples/s), without sampling"
        if self._cache_seconds:
            text += f"; before that {timedelta(seconds=math.ceil(self._cache_seconds))} to encode"
        return text

    def _disk_text(
        self, config: RunConfig, sizes: Mapping[str, int], export: Mapping[str, str]
    ) -> str:
        saves = math.ceil(config.max_steps / config.save_every)
        # One more than are kept, since the old one goes only when the new one is whole.
        held = min(saves, config.keep_last + 1) if config.keep_last else saves
        held += config.keep_every and config.max_steps // config.keep_every
        snapshots = math.ceil(config.max_steps / config.snapshot_interval())
        needs = {
            f"{held} checkpoint(s)": held * sum(sizes.values()),
            "the model": sum(sizes[name] for name in export),
            f"{snapshots} snapshot(s)": snapshots * sizes.get("post_hoc", 0) / 2,  # in float16
            "the cache": self._cache_bytes,
        }
        total, free = sum(needs.values()), shutil.disk_usage(self._disk).free
        if total > free:
            warn(f"the run needs {size_text(total)}, and {self._disk} has {size_text(free)} free.")
        shares = ", ".join(f"{size_text(size)} for {what}" for what, size in needs.items() if size)
        return f"{size_text(total)} of {size_text(free)} free: {shares}"


def _parameters(parts: Mapping[str, Stateful]) -> str:
    modules = {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
    counts = {name: sum(p.numel() for p in part.parameters()) for name, part in modules.items()}
    return ", ".join(f"{count:,} ({name})" for name, count in counts.items() if count)


def _bytes_of(part: Stateful) -> int:
    _, tensors = split_tensors(part.state_dict())
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
