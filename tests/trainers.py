"""Each package in packages/, driven through its installed commands as a user would."""

import json
import os
import signal
import subprocess
import sys
import time
import tomllib
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import load_file

from gencore_forks import ARE_WANTED, Fork

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
STEPS = 40
TIMEOUT = 600
# The demo needs no download, and no test here may make one.
ENV = {**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
if sys.platform == "darwin":
    ENV["GLOO_SOCKET_IFNAME"] = "lo0"


class Trainer:
    """A package and its tests/contract.toml, which says how to make its commands tiny."""

    def __init__(self, folder):
        self.folder, self.name = folder, folder.name
        self.module = self.name.replace("-", "_")
        self.scripts = tomllib.loads((folder / "pyproject.toml").read_text())["project"]["scripts"]
        self.contract = tomllib.loads((folder / "tests" / "contract.toml").read_text())
        self.sampler = "sample" if f"{self.name}-sample" in self.scripts else "reconstruct"
        self.presets = self.flags("presets")
        self.verbs = {script.removeprefix(f"{self.name}-") for script in self.scripts}
        keys = self.contract.keys() - {"train", "sample", "eval", "prepare", "stored"}
        stored = ["stored"] * (folder / "tests" / "stored").is_dir()
        self.declared = {*self.verbs, *self.presets, *self.flags("offers"), *keys, *stored}
        """What tests/selection.toml may ask of a package."""

    def flags(self, name):
        return self.contract.get(name, "").split()

    def tiny(self, preset):
        """Flags with which a preset is quick and needs no download."""
        return self.flags(f"train_{preset}") or self.flags("train")

    def command(self, verb, *arguments):
        return [BIN / f"{self.name}-{verb}", *arguments]

    def training_flags(self, run_dir, *more):
        schedule = f"--max-steps {STEPS} --save-every 2 --log-every 1 --keep-last 2".split()
        common = ["--global-batch-size", 4, "--device", "cpu", "--sample-every", 0]
        return [*self.flags("train"), *schedule, *common, "--run-dir", run_dir, *more]

    def training(self, run_dir, *more):
        return self.command("train", *self.training_flags(run_dir, *more))


TRAINERS = [Trainer(path.parent) for path in sorted(ROOT.glob("packages/*/pyproject.toml"))]


def run(command, status=0, *, timeout=TIMEOUT, **options):
    with started(command, **options) as process:
        stdout, stderr = process.communicate(timeout=timeout)
    assert process.returncode == status, stderr
    return subprocess.CompletedProcess(command, status, stdout, stderr)


def full_help(script, *arguments):
    flag = "--help-all" if script.endswith("-train") else "--help"
    return run([BIN / script, *arguments, flag], env=ENV | {"PYTHONUTF8": "1"}).stdout


def refused(command, *phrases, **options):
    """Bad input: status 2 and one message, which holds each phrase."""
    result = run(command, status=2, **options)
    assert "Traceback" not in result.stderr
    assert result.stderr.count("error:") == 1, result.stderr
    message = result.stderr.partition("error:")[2]
    for phrase in phrases:
        assert str(phrase) in message
    assert result.stdout == ""


@contextmanager
def started(command, env=ENV, cwd=".", *, fresh=False):
    """A command in its own process group, none of which outlives the block.

    One of ours is a fork that has imported torch, unless it is to be `fresh`, or `env` changes how
    Python or torch starts.
    """
    command = list(map(str, command))
    is_ours = any(Path(command[0]).name in trainer.scripts for trainer in TRAINERS)
    is_ours |= command[0] == sys.executable and Path(command[1]).parent == ROOT / "examples"
    fresh |= any(name.startswith(("PYTHON", "OMP_")) for name, _ in env.items() ^ ENV.items())
    if ARE_WANTED and is_ours and not fresh:
        process = Fork(command, env=env, cwd=cwd, capture=True, own_group=True)
    else:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(command, env=env, cwd=cwd, start_new_session=True, **pipes)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError, PermissionError):  # macOS, for a group that has ended
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def wait_for_checkpoint(process, run_dir, step):
    """Return once the running `process` has saved a checkpoint at or after `step`."""
    deadline = time.monotonic() + TIMEOUT
    while max(checkpoint_steps(run_dir), default=0) < step:
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def picture_folder(root, count):
    """Captioned pictures in two classes."""
    for index in range(count):
        folder = root / ("cats", "dogs")[index % 2]
        folder.mkdir(parents=True, exist_ok=True)
        top = -0.3 if root.name.startswith(("val", "test")) else -1  # no copies of training's
        Image.effect_mandelbrot((48, 40), (-2, top, index / 9, 1), 9).save(folder / f"{index}.JPG")
        (folder / f"{index}.txt").write_text(f"picture {index} of {folder.name}")
    return root


def checkpoint_steps(run_dir):
    return sorted(int(path.name[5:]) for path in run_dir.glob("checkpoints/step-*"))


def metrics(run_dir):
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def weights(run_dir):
    return load_file(run_dir / "model.safetensors")


def same_bits(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[k], second[k]) for k in first)


def snapshot(folder):
    """Every file's content by its relative path."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def flattened(settings, prefix=""):
    """Nested settings with dotted keys."""
    flat = {}
    for key, value in settings.items():
        is_group = isinstance(value, dict)
        flat |= flattened(value, f"{prefix}{key}.") if is_group else {prefix + key: value}
    return flat
