"""What a run leaves behind, and that no way of ending it changes the result."""

import json
import math
import os
import shutil
import signal
import sys

import yaml
from safetensors import safe_open
from trainers import (
    STEPS,
    TIMEOUT,
    checkpoint_steps,
    metrics,
    refused,
    run,
    same_bits,
    started,
    wait_for_checkpoint,
    weights,
)


def interrupt(command, run_dir, number, *, after, group=True):
    """Send a signal once the run is past a checkpoint; check how it ends."""
    after = max([after, *(step + 1 for step in checkpoint_steps(run_dir))])
    with started(command) as process:
        wait_for_checkpoint(process, run_dir, after)
        (os.killpg if group else os.kill)(process.pid, number)
        # This returns only when every process that holds the pipe has ended.
        _, errors = process.communicate(timeout=TIMEOUT)
    assert not (run_dir / "model.safetensors").exists()
    if number != signal.SIGKILL:
        assert process.returncode == 75, errors
        assert "Traceback" not in errors
        assert errors.count("same command") == 1
        assert checkpoint_steps(run_dir)[-1] == metrics(run_dir)[-1]["step"]


def assert_same_run(first, second):
    assert same_bits(weights(first), weights(second))
    assert [row["step"] for row in metrics(first)] == list(range(1, STEPS + 1))
    assert [row["loss"] for row in metrics(first)] == [row["loss"] for row in metrics(second)]


def test_the_folder_holds_what_scripts_expect(trainer, finished):
    rows = metrics(finished)
    assert [row["step"] for row in rows] == list(range(1, STEPS + 1))
    assert all(math.isfinite(row[key]) for row in rows for key in ("loss", "lr", "samples_per_s"))
    assert checkpoint_steps(finished) == [STEPS - 2, STEPS]
    assert {path.name[:13] for path in finished.glob("samples/*.png")} == {
        f"step-{step:08d}" for step in (STEPS // 2, STEPS)
    }
    report = (finished / "report.html").read_text()
    assert "<polyline" in report and "data:image/png" in report and "://" not in report
    assert "A number that this trainer logs" not in report  # each curve says what it is

    config = yaml.safe_load((finished / "config.yaml").read_text())
    assert config.pop("versions").keys() >= {trainer.name, "gencore", "torch"}
    config.pop("given", None)  # how the settings were arrived at, and not one of them
    for private in ("run_dir", "master_address", "wandb_entity"):  # a model file is passed on
        del config[private]
    with safe_open(finished / "model.safetensors", "np") as stored:
        assert json.loads(stored.metadata()["config"]) == config
    suffixes = {path.suffix for path in finished.glob("checkpoints/*/*")}
    assert suffixes == {".json", ".safetensors"}


def test_kills_and_signals_leave_the_result_unchanged(trainer, finished, tmp_path):
    command = trainer.training(tmp_path)
    interrupt(command, tmp_path, signal.SIGKILL, after=4)
    interrupt([*command, "--workers", 1], tmp_path, signal.SIGTERM, after=0)
    interrupt(command, tmp_path, signal.SIGKILL, after=trainer.contract.get("kill_after", 0))
    run(command)
    assert_same_run(tmp_path, finished)


def test_two_processes_resume_exactly(trainer, tmp_path):
    middle = trainer.contract.get("kill_after", 4)
    flags = ["--nproc", 2, "--save-every", middle, "--max-steps", middle + 2]
    run(trainer.training(tmp_path, *flags, "--sample-every", middle))
    steady = weights(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints" / f"step-{middle + 2:08d}")
    (tmp_path / "model.safetensors").unlink()
    assert f"after step {middle}" in run(trainer.training(tmp_path, *flags)).stderr
    assert same_bits(weights(tmp_path), steady)


def test_kills_and_signals_leave_the_result_of_two_processes_unchanged(trainer, tmp_path):
    steady, broken = tmp_path / "steady", tmp_path / "broken"
    run(trainer.training(steady, "--nproc", 2))
    command = trainer.training(broken, "--nproc", 2)
    after = trainer.contract.get("kill_after", 4)
    interrupt(command, broken, signal.SIGKILL, after=after, group=False)
    interrupt(command, broken, signal.SIGUSR1, after=0, group=False)
    run(command)
    assert_same_run(broken, steady)

    # Its checkpoint also serves one process, and more steps extend it.
    run(trainer.training(broken, "--max-steps", STEPS + 2))
    assert [row["step"] for row in metrics(broken)] == list(range(1, STEPS + 3))
    assert not same_bits(weights(broken), weights(steady))


def test_a_live_run_refuses_a_second_job_and_stops_on_ctrl_c(trainer, tmp_path):
    command = trainer.training(tmp_path, "--max-steps", 1_000_000)
    with started(command) as process:
        wait_for_checkpoint(process, tmp_path, 2)
        os.kill(process.pid, signal.SIGSTOP)
        refused(command, tmp_path, "in use")
        os.kill(process.pid, signal.SIGCONT)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(TIMEOUT) == 75
    assert checkpoint_steps(tmp_path)[-1] == metrics(tmp_path)[-1]["step"]


def test_a_copy_with_a_damaged_checkpoint_falls_back(trainer, finished, tmp_path):
    copy = shutil.copytree(finished, tmp_path / "copy")
    (copy / "model.safetensors").unlink()
    (copy / "notes.txt").write_text("mine")
    damaged = next(copy.glob(f"checkpoints/step-{STEPS:08d}/*.safetensors"))
    content = bytearray(damaged.read_bytes())
    content[-1] ^= 1
    damaged.write_bytes(content)
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4')

    module = [sys.executable, "-m", f"{trainer.module}.train"]
    result = run([*module, "--config", copy / "config.yaml", "--run-dir", copy])
    assert f"step-{STEPS:08d}" in result.stderr and "damaged" in result.stderr
    assert_same_run(copy, finished)
    assert (copy / "notes.txt").read_text() == "mine"
