"""Every launcher gives the run that --nproc gives. They are gencore's, so one package serves."""

import os
import signal
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from trainers import (
    BIN,
    ENV,
    TIMEOUT,
    TRAINERS,
    metrics,
    picture_folder,
    run,
    same_bits,
    started,
    wait_for_checkpoint,
    weights,
)

pytestmark = pytest.mark.xdist_group("launchers")
PRIOR = next(trainer for trainer in TRAINERS if trainer.name == "prior")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="finds ranks through /proc")


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("nproc")
    run(PRIOR.training(run_dir, "--nproc", 2), fresh=True)
    return weights(run_dir)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run_together(*commands_and_variables):
    with ExitStack() as stack:
        processes = [
            stack.enter_context(started(command, {**ENV, **variables}))
            for command, variables in commands_and_variables
        ]
        for process in processes:
            _, errors = process.communicate(timeout=TIMEOUT)
            assert process.returncode == 0, errors


def last_child(process):
    tasks = Path(f"/proc/{process.pid}/task").iterdir()
    return max(int(pid) for task in tasks for pid in (task / "children").read_text().split())


def test_srun(expected, port, tmp_path):
    job = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    job |= {"SLURM_STEP_NODELIST": "127.0.0.[1-2]", "MASTER_PORT": str(port)}
    tasks = [{**job, "SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
    run_together(*((PRIOR.training(tmp_path), task) for task in tasks))
    assert same_bits(weights(tmp_path), expected)


def test_two_nodes_by_flags(expected, port, tmp_path):
    command = PRIOR.training(tmp_path, "--nnodes", 2, "--master-port", port, "--node-rank")
    run_together(([*command, 0], {}), ([*command, 1], {}))
    assert same_bits(weights(tmp_path), expected)


def test_two_torchrun_nodes(expected, port, tmp_path):
    nodes = [*TORCHRUN, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    script = ["-m", "prior.train", *PRIOR.training_flags(tmp_path)]
    run_together(*(([*nodes, "--node-rank", rank, *script], {}) for rank in (0, 1)))
    assert same_bits(weights(tmp_path), expected)


def test_accelerate(expected, port, tmp_path):
    # Without MPI, accelerate starts several processes only in its torchrun mode.
    launch = [BIN / "accelerate", "launch", "--multi_gpu", "--num_processes", 2]
    script = ["-m", "prior.train", *PRIOR.training_flags(tmp_path)]
    run([*launch, "--main_process_ip", "127.0.0.1", "--main_process_port", port, *script])
    assert same_bits(weights(tmp_path), expected)


@needs_proc
def test_torchrun_restarts_after_a_killed_rank(expected, port, tmp_path):
    launch = [*TORCHRUN, "--nproc-per-node", 2, "--max-restarts", 1]
    launch += ["--master-addr", "127.0.0.1", "--master-port", port]
    with started([*launch, "-m", "prior.train", *PRIOR.training_flags(tmp_path)]) as process:
        wait_for_checkpoint(process, tmp_path, 4)
        os.kill(last_child(process), signal.SIGKILL)
        _, errors = process.communicate(timeout=TIMEOUT)
    assert process.returncode == 0 and "Resuming" in errors, errors
    assert same_bits(weights(tmp_path), expected)


@needs_proc
def test_a_killed_rank_ends_the_others_with_one_message(tmp_path):
    command = PRIOR.training(tmp_path, "--nproc", 2, "--workers", 1, "--max-steps", 1_000_000)
    with started(command, fresh=True) as process:
        wait_for_checkpoint(process, tmp_path, 2)
        os.kill(last_child(process), signal.SIGKILL)
        _, errors = process.communicate(timeout=TIMEOUT)  # until no process holds the pipe
    assert process.returncode == 1
    assert "was killed by SIGKILL" in errors and "Traceback" not in errors


def test_the_validation_loss_is_the_same_for_any_number_of_ranks(tmp_path):
    """Without a learning rate, only other samples or other noise could move it."""
    data = ["--preset", "demo", "--data", picture_folder(tmp_path / "data", 24), "--lr", 0]
    flags = [*data, "--val-share", 0.3, "--eval-every", 1, "--device-batch-size", 2]
    for ranks in (1, 2):
        run(PRIOR.training(tmp_path / "run", *flags, "--nproc", ranks, "--max-steps", ranks))
    one, two = (row for row in metrics(tmp_path / "run") if "val_loss" in row)
    assert one["val_count"] > 2  # so each rank has a batch
    for name in ("val_count", "val_loss", "train_loss"):
        assert two[name] == pytest.approx(one[name], rel=1e-5)


def test_three_ranks_resume_exactly(tmp_path):
    """Unlike a sum of two, a sum of three depends on the order that DDP's buckets give it."""
    flags = ["--nproc", 3, "--global-batch-size", 6, "--max-steps"]
    run(PRIOR.training(tmp_path / "steady", *flags, 8))
    for steps in (4, 8):
        run(PRIOR.training(tmp_path / "resumed", *flags, steps))
    assert same_bits(weights(tmp_path / "resumed"), weights(tmp_path / "steady"))
