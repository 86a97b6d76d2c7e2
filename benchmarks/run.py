"""Time our code and its baselines in turns, and print a line of JSON for each case.

It runs from this tree, uninstalled. A peer whose library is absent is named and left out.
"""

import argparse
import importlib
import json
import os
import platform
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PROJECTS = [*sorted(ROOT.glob("packages/*/")), ROOT / "shared" / "gencore"]
sys.path[1:1] = [str(project / part) for project in PROJECTS for part in ("src", "benchmarks")]
sys.path.append(str(ROOT / "shared" / "testing"))
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asking for a GPU must not spoil forking

import torch  # noqa: E402
from overhead import overhead  # noqa: E402
from sides import LeftOut, Runner  # noqa: E402

from gencore.settings import RunConfig  # noqa: E402
from gencore_benchmarking import Case  # noqa: E402

OURS = ("ours", "ours compiled")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="projects or cases to run, such as prior or prior/step; else all")
    add("--device", choices=["cpu", "cuda"], help="cuda if there is one")
    add("--scale", choices=["tiny", "cpu", "gpu"], help="the models' sizes; by the device")
    add("--precision", choices=["fp32", "bf16"], help="of every side; bf16 on cuda")
    add("--rounds", type=int, default=7, help="timed steps of each side")
    add("--no-compile", action="store_true", help="leave out the sides with torch.compile")
    add("--no-deterministic", action="store_true", help="let ours use the fastest CUDA kernels")
    add("--minutes", type=float, help="give up on sides that take too long to start; 9 on cuda")
    add("--processor-time", action="store_true", help="for one CPU thread on a shared machine")
    args = parser.parse_args()
    os.environ["BENCH_PROCESSOR_TIME"] = "1" * args.processor_time
    args.device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    on_gpu = args.device == "cuda"
    args.scale = args.scale or ("gpu" if on_gpu else "cpu")
    args.precision = args.precision or ("bf16" if on_gpu else "fp32")
    args.minutes = args.minutes or (9 if on_gpu else None)
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    return args


def find_cases(names: Sequence[str], scale: str) -> Iterator[tuple[str, Case | None]]:
    """None stands for a package's overhead, which is a share of its step and not a ratio."""
    for project in PROJECTS:
        if names and not any(name.partition("/")[0] == project.name for name in names):
            continue
        cases: dict[str, Case | None] = {
            case.name: case
            for file in sorted(project.glob("benchmarks/*_cases.py"))
            for case in importlib.import_module(file.stem).cases(scale)
        }
        if scale == "cpu" and project.name != "gencore":
            cases["overhead"] = None
        for short, case in cases.items():
            if not names or {project.name, f"{project.name}/{short}"} & set(names):
                yield f"{project.name}/{short}", case


def measure(case: Case, args: argparse.Namespace, patience: float | None) -> dict[str, Any]:
    config = RunConfig(
        device=args.device, precision=args.precision, deterministic=not args.no_deterministic
    )
    wanted = {name: (side, config) for name, side in case.baselines.items()}
    if args.no_compile:
        wanted = {name: entry for name, entry in wanted.items() if "compiled" not in name}
    wanted["ours"] = case.ours, config
    if case.compiles and not args.no_compile:
        wanted["ours compiled"] = case.ours, replace(config, compile=True)
    left_out: dict[str, str] = {}
    with ExitStack() as exits:
        folder = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="benchmark-")))
        if case.prepare:
            case.prepare(folder)
        runners = {}
        for name, (side, settings) in wanted.items():
            runners[name] = Runner(side, settings, folder, ours=name in OURS, between=case.between)
            exits.callback(runners[name].close)
        start = time.monotonic()
        for name in wanted:
            may_wait = patience and max(0, start + patience - time.monotonic())
            try:
                runners[name].answer(may_wait if name == "ours compiled" else None)
            except LeftOut as reason:
                left_out[name] = str(reason)
                runners.pop(name).close()
        seconds: dict[str, list[float]] = {name: [] for name in runners}
        for number in range(args.rounds):
            for name in list(runners)[:: -1 if number % 2 else 1]:  # so that drift favours no side
                seconds[name].append(runners[name].ask("seconds"))
        sides = {name: runner.ask("costs") for name, runner in runners.items()}
    return summarise(case, seconds, sides) | ({"left_out": left_out} if left_out else {})


def summarise(
    case: Case, seconds: dict[str, list[float]], sides: dict[str, dict[str, Any]]
) -> dict[str, Any]:
    for name, side in sides.items():
        median = statistics.median(seconds[name])
        side["seconds"], side["samples_per_s"] = _rounded(median), _rounded(case.samples / median)
        if flops := side.setdefault("flops_per_step", sides.get("ours", {}).get("flops_per_step")):
            side["gflops_per_s"] = _rounded(flops / median / 1e9)
            if peak := side["peak_flops"]:
                side["utilisation"] = _rounded(flops / median / peak)
        del side["peak_flops"]
    ratios = []
    for ours in (name for name in sides if name in OURS):
        for baseline in (name for name in sides if name not in OURS):
            pairs = [b / a for a, b in zip(seconds[ours], seconds[baseline], strict=True)]
            memory = [sides[name]["peak_tensor_bytes"] for name in (ours, baseline)]
            ratios.append(
                {
                    "of": ours,
                    "to": baseline,
                    "speed": _rounded(statistics.median(pairs)),
                    "spread": [_rounded(min(pairs)), _rounded(max(pairs))],
                    "target": case.targets.get(baseline),
                    "memory": _rounded(memory[0] / memory[1]) if memory[1] else None,
                }
            )
    return {"about": case.about, "ratios": ratios, "sides": sides}


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def main() -> None:
    args = parse_arguments()
    cases = list(find_cases(args.names, args.scale))
    known = {part for name, _ in cases for part in (name, name.partition("/")[0])}
    if unknown := [name for name in args.names if name not in known]:
        raise SystemExit(f"error: no project or case is called {', '.join(unknown)}.")
    setting = {key: getattr(args, key) for key in ("device", "scale", "precision", "rounds")}
    setting |= {"threads": torch.get_num_threads(), "torch": torch.__version__}
    setting["machine"] = platform.machine()
    end = args.minutes and time.monotonic() + 60 * args.minutes
    failed = []
    for number, (name, case) in enumerate(cases):
        patience = end and max(1, (end - time.monotonic()) / (len(cases) - number))
        try:
            project = name.partition("/")[0]
            result = measure(case, args, patience) if case else overhead(project, args.device)
        except Exception as error:  # the other cases are still worth having
            print(f"{name} failed: {str(error) or 'a side was killed'}", file=sys.stderr)
            failed.append(name)
            continue
        print(json.dumps({"case": name, **setting, **result}), flush=True)
        for ratio in result.get("ratios", ()):
            line = "{of} ÷ {to}: {speed}× {spread}, target {target}, memory {memory}×"
            print(name, line.format(**ratio), file=sys.stderr)
    if failed:
        raise SystemExit(f"error: {', '.join(failed)} failed.")


if __name__ == "__main__":
    main()
