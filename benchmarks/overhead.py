"""The share of a real `small` step that goes to seeding, the guard, the average and the log."""

import functools
import importlib
import statistics
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image
from sides import clock

from gencore.processes import World
from gencore.training import EMA, Updater

TARGET = 0.03
_SECONDS, _WARM_UP_STEPS = 10, 3


class _Enough(Exception):
    pass


def overhead(package: str, device: str) -> dict[str, Any]:
    """Measured in a process of its own. It needs the package's libraries and `small`'s encoders."""
    with ProcessPoolExecutor(1, get_context("fork")) as pool, TemporaryDirectory() as folder:
        return pool.submit(_measure, package, device, Path(folder)).result()


def _measure(package: str, device: str, folder: Path) -> dict[str, Any]:
    """Runs the package's own `train`, with clocks around gencore's parts."""
    from gencore.runs import Log, Run
    from gencore.settings import parse_training

    spent: dict[str, float] = defaultdict(float)
    clipped: list[Updater] = []
    steps: list[dict[str, float]] = []

    def now() -> float:
        if device == "cuda":
            torch.cuda.synchronize()
        return clock()

    def charge(owner: Any, name: str, part: str, sign: int = 1) -> None:
        inner = getattr(owner, name)

        @functools.wraps(inner)
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = now()
            result = inner(*args, **kwargs)
            spent[part] += sign * (now() - start)
            return result

        setattr(owner, name, timed)

    def start_updater(updater: Updater, *args: Any, **kwargs: Any) -> None:
        make_updater(updater, *args, **kwargs)
        # The update itself is the model's work.
        charge(updater.optimizer, "step", "guard", sign=-1)
        charge(updater.optimizer, "zero_grad", "guard", sign=-1)
        if kwargs.get("max_grad_norm"):  # then the recipe takes the norm, and the guard reads it
            clipped.append(updater)

    def start_average(average: EMA, *args: Any, **kwargs: Any) -> None:
        kwargs["start"] = 1  # as it is for most of a run
        make_average(average, *args, **kwargs)

    def end_step(run: Run, step: int) -> None:
        timed_end_step(run, step)
        steps.append({**spent, "end": now()})
        spent.clear()
        timed = steps[_WARM_UP_STEPS:]
        if len(timed) > 10 and timed[-1]["end"] - timed[0]["end"] > _SECONDS:
            raise _Enough

    charge(World, "seed", "seeding")
    charge(Updater, "step", "guard")
    charge(torch.nn.utils, "get_total_norm", "norm")
    charge(torch.nn.utils, "clip_grads_with_norm_", "scaling")
    charge(EMA, "update", "average")
    charge(Log, "record", "log")
    charge(Run, "end_step", "log")
    make_updater, make_average, timed_end_step = Updater.__init__, EMA.__init__, Run.end_step
    EMA.__init__ = start_average  # type: ignore[method-assign,assignment]
    Updater.__init__, Run.end_step = start_updater, end_step  # type: ignore[method-assign,assignment]

    module = importlib.import_module(package.replace("-", "_"))
    flags = ["--preset", "small", "--device", device]
    flags += ["--data", str(_pictures(folder / "data")), "--run-dir", str(folder / "run")]
    flags += ["--sample-every", "0", "--save-every", "1000000", "--max-steps", "1000000"]
    try:
        module.train(parse_training(module.Config, flags))
    except _Enough:
        del steps[:_WARM_UP_STEPS]
    seconds = (steps[-1]["end"] - steps[0]["end"]) / (len(steps) - 1)
    parts = {
        part: statistics.fmean(step.get(part, 0) for step in steps[1:]) / seconds
        for part in ("seeding", "guard", "average", "log", "norm", "scaling")
    }
    clipping = parts.pop("scaling") + parts.pop("norm") * bool(clipped)
    parts["guard"] -= clipping
    figures = {"share": sum(parts.values()), **parts, "clipping": clipping, "seconds": seconds}
    return {"target": TARGET, **{name: round(value, 4) for name, value in figures.items()}}


def _pictures(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    for number in range(128):
        path = folder / f"class-{number % 4}" / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(path)
    return folder
