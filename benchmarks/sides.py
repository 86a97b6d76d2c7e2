"""One side of a case in a process of its own, so that no side sees another's settings or memory."""

import itertools
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from gencore.processes import World, open_world
from gencore.processes.devices import peak_flops, peak_process_bytes
from gencore.settings import RunConfig
from gencore.training.flops import counting_flops
from gencore_benchmarking import Bench, Side, Step


def clock() -> float:
    """With --processor-time, other jobs on the machine do not count."""
    return time.process_time() if os.getenv("BENCH_PROCESSOR_TIME") else time.perf_counter()


class LeftOut(Exception):
    """This side cannot be measured here, for the reason given."""


class Runner:
    """Builds a side and warms it up at once, then answers `seconds` and `costs` when asked."""

    def __init__(
        self, side: Side, config: RunConfig, folder: Path, *, ours: bool, between: bool
    ) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        arguments = (theirs, side, config, folder, ours, between)
        self._process = multiprocessing.get_context("fork").Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()

    def answer(self, timeout: float | None = None) -> Any:
        if not self._pipe.poll(timeout):
            raise LeftOut("not ready within its share of --minutes")
        kind, value = self._pipe.recv()
        if kind == "error":
            raise RuntimeError(value)
        if kind == "left out":
            raise LeftOut(value)
        return value

    def ask(self, question: str) -> Any:
        self._pipe.send(question)
        return self.answer()

    def close(self) -> None:
        assert self._process.pid is not None
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with its loaders and compilers
        self._process.kill()
        self._process.join()


def _serve(
    pipe: Connection, side: Side, config: RunConfig, folder: Path, ours: bool, between: bool
) -> None:
    os.setpgid(0, 0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    plain = World(device=torch.device(config.device), kind=config.device)
    plain.precision = config.precision
    try:
        with open_world(config) if ours else nullcontext(plain) as world:
            torch.manual_seed(0)
            with _peak_tensor_bytes(world) as (reset, peak):
                step = side(Bench(world, config, folder))
                _seconds(step, world, between)  # compiles, and makes the optimizer's state
                reset()
                _seconds(step, world, between)
            pipe.send(("ready", None))
            while pipe.recv() == "seconds":
                pipe.send(("seconds", _seconds(step, world, between)))
            rate = peak_flops(world.device, world.precision, tf32=True)
            costs: dict[str, Any] = {"peak_tensor_bytes": peak(), "peak_flops": rate}
            costs["peak_process_bytes"] = peak_process_bytes()
            if not config.compile:  # a compiled model's kernels are closed to the counter
                with counting_flops() as counter:
                    _seconds(step, world, between)
                costs["flops_per_step"] = counter.get_total_flops()
            pipe.send(("costs", costs))
    except ModuleNotFoundError as error:
        pipe.send(("left out", str(error)))
    except Exception:
        pipe.send(("error", traceback.format_exc()))


def _seconds(step: Step, world: World, between: bool) -> float:
    start = clock()
    finish: Any = step()
    if world.kind == "cuda":
        torch.cuda.synchronize()
    seconds = clock() - start
    if between:
        finish()
    return seconds


@contextmanager
def _peak_tensor_bytes(world: World) -> Iterator[tuple[Callable[[], Any], Callable[[], int]]]:
    """A function that forgets the peak so far, and one that gives the peak after the block."""
    if world.kind == "cuda":
        yield torch.cuda.reset_peak_memory_stats, torch.cuda.max_memory_allocated
        return
    resets: list[int] = []

    def peak() -> int:
        events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        held = list(itertools.accumulate((event.nbytes() for event in events), initial=0))
        return max(held[sum(event.start_ns() < resets[0] for event in events) :])

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        torch.autograd._enable_record_function(False)  # allocations only
        yield lambda: resets.append(time.time_ns()), peak
        torch.autograd._enable_record_function(True)
