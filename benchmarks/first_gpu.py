"""Check this tree on a GPU in ten minutes, most important first, and write each result at once.

Nothing needs to be installed but torch, torchvision and pip. For a machine without a network, bring

    pip download --dest wheels -r benchmarks/first_gpu_wheels.txt
    pip download --dest wheels --no-deps torch-fidelity
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = [path.parent.name for path in sorted(ROOT.glob("packages/*/pyproject.toml"))]
REQUIREMENTS = ROOT / "benchmarks" / "first_gpu_wheels.txt"
UTILISATION = ("utilisation-exact", "utilisation-fastest")
WRITE_SCENES = """
import pathlib, sys
from gencore.demo import Scenes
for index, scene in enumerate(Scenes(32, count=2000)):
    folder = pathlib.Path(sys.argv[1], f"{scene.label:02d}")
    folder.mkdir(parents=True, exist_ok=True)
    scene.image().save(folder / f"{index}.png")
"""


class Stage(NamedTuple):
    name: str
    share: float
    """Of the whole time. What a stage does not use goes to the later ones."""
    jobs: dict[str, list[Any]]
    """Python's arguments, by name. A stage's jobs run side by side."""


def parse_arguments() -> argparse.Namespace:
    verbatim = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=verbatim)
    add = parser.add_argument
    add("packages", nargs="*", default=PACKAGES, help="only these; else all")
    add("--wheels", type=Path, help="a folder of wheels; they go into a temporary folder")
    add("--out", type=Path, default=Path("first-gpu"), help="a new or empty folder for results")
    add("--data", help="images for the modern run; else drawn scenes")
    add("--minutes", type=float, default=9.5, help="the time for everything")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses, at tiny sizes")
    args = parser.parse_args()
    if unknown := set(args.packages) - set(PACKAGES):
        parser.error(f"no package is called {', '.join(unknown)}. There are {', '.join(PACKAGES)}.")
    if args.out.exists() and (args.out.is_file() or any(args.out.iterdir())):
        parser.error(f"--out {args.out} is in use. Give a new or empty folder.")
    return args


def stages(args: argparse.Namespace, scratch: Path) -> list[Stage]:
    def tests(keywords: str) -> dict[str, list[Any]]:
        pytest = ["-m", "pytest", "-v", "-p", "no:cacheprovider", ROOT / "tests/test_gpu.py"]
        return {name: [*pytest, "-k", keywords, "--project", name] for name in args.packages}

    scale = "gpu" if args.device == "cuda" else "tiny"
    bench = [ROOT / "benchmarks/run.py", "--device", args.device, "--scale", scale, "--rounds", 3]
    bench.append("--no-compile")
    found = [
        Stage("precision-and-resume", 0.2, tests("fp32_resumes or half_precision")),
        Stage("compile", 0.2, tests("compiled")),
        Stage("nccl-and-fsdp2", 0.12, tests("nccl")),
    ]
    if "mdt-latent" in args.packages:
        data = args.data or scratch / "scenes"
        modern = ["-m", "mdt_latent.train", "--data", data, "--image-size", 32]
        modern += ["--preset", "modern", "--time-budget", "45s", "--device", args.device]
        case = "mdt-latent/utilisation" if args.device == "cuda" else "mdt-latent/plain"
        found += [
            *[Stage("scenes", 0.03, {"write": ["-c", WRITE_SCENES, data]})] * (not args.data),
            Stage("modern", 0.13, {"mdt-latent": [*modern, "--run-dir", scratch / "modern"]}),
            Stage("utilisation", 0.06, {"exact": [*bench, case]}),
            Stage("utilisation", 0.06, {"fastest": [*bench, case, "--no-deterministic"]}),
        ]
    return [*found, *(Stage("speed", 0.04, {name: [*bench, name]}) for name in args.packages)]


def run_job(name: str, arguments: list[Any], out: Path, deadline: float) -> bool:
    """Its output goes to NAME.out and NAME.err as it comes, and its verdict to results.jsonl."""
    start, status = time.monotonic(), "out of time"
    if start < deadline:
        with (out / f"{name}.out").open("w") as stdout, (out / f"{name}.err").open("w") as stderr:
            command = [sys.executable, "-u", *map(str, arguments)]
            job = subprocess.Popen(command, stdout=stdout, stderr=stderr, start_new_session=True)
        with suppress(subprocess.TimeoutExpired):
            status = "failed" if job.wait(deadline - start) else "passed"
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(job.pid, signal.SIGINT)  # a benchmark ends its own processes on this
            job.wait(3)
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
    report(out, job=name, status=status, seconds=round(time.monotonic() - start))
    return status == "passed"


def report(out: Path, **result: Any) -> None:
    print(line := json.dumps(result), flush=True)
    with (out / "results.jsonl").open("a") as file:
        file.write(line + "\n")


def report_utilisation(out: Path) -> None:
    files = (out / f"{name}.out" for name in UTILISATION)
    exact, fastest = (json.loads(file.read_text())["sides"]["ours"] for file in files)
    cost = round(exact["seconds"] / fastest["seconds"] - 1, 3)
    report(out, utilisation=exact.get("utilisation"), cost_of_determinism=cost)


def prepare_python(args: argparse.Namespace, libraries: Path) -> str:
    """Make this tree and the wheels importable for the jobs. Returns a line on the machine."""
    if args.wheels:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-compile"]
        pip += ["--find-links", str(args.wheels), "--upgrade", "--target", str(libraries)]
        # torch-fidelity's dependencies would bring a second torch.
        for wanted in (["-r", str(REQUIREMENTS)], ["--no-deps", "torch-fidelity>=0.4"]):
            if subprocess.run([*pip, *wanted]).returncode:
                refuse(f"{args.wheels} lacks wheels for this Python. --help says how to get them.")
    paths = [*ROOT.glob("*/*/src"), libraries, *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(PYTHONPATH=os.pathsep.join(map(str, paths)), TEST_DEVICE=args.device)
    name = "torch.cuda.get_device_name()" if args.device == "cuda" else "'cpu'"
    code = "import diffusers, pytest, torch, torch_fidelity, gencore.runs.run\n"
    code += f"print('torch', torch.__version__, {name})"
    probe = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if probe.returncode:
        reason = probe.stderr.strip().rpartition("\n")[2]
        refuse(f"{reason}. Give --wheels for missing libraries, or --device cpu without a GPU.")
    return probe.stdout.strip()


def refuse(message: str) -> None:
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(2)


def main() -> None:
    args = parse_arguments()
    end = time.monotonic() + 60 * args.minutes
    passed: dict[str, bool] = {}
    with tempfile.TemporaryDirectory(prefix="first-gpu-") as scratch:
        machine = prepare_python(args, Path(scratch, "libraries"))
        args.out.mkdir(parents=True, exist_ok=True)
        report(args.out, machine=machine)
        left = stages(args, Path(scratch))
        while left:
            share = left[0].share / sum(stage.share for stage in left)
            stage, deadline = left.pop(0), (1 - share) * time.monotonic() + share * end
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                jobs = {f"{stage.name}-{name}": job for name, job in stage.jobs.items()}
                runs = {
                    n: pool.submit(run_job, n, job, args.out, deadline) for n, job in jobs.items()
                }
            passed |= {name: run.result() for name, run in runs.items()}
            for picture in Path(scratch).glob("modern/samples/*"):
                shutil.move(picture, args.out / f"modern-{picture.name}")
            if "utilisation-fastest" in jobs and all(map(passed.get, UTILISATION)):
                report_utilisation(args.out)
    if failed := [name for name in passed if not passed[name]]:
        raise SystemExit(f"Not passed: {', '.join(failed)}. Their output is in {args.out}.")


if __name__ == "__main__":
    main()
