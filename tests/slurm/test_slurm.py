"""`nox -s slurm`: jobs under real SLURM daemons, on one node with two tasks."""

import os
import pty
import shlex
import socket
import subprocess
import time
from contextlib import ExitStack

import pytest
from trainers import (
    ENV,
    ROOT,
    TIMEOUT,
    TRAINERS,
    checkpoint_steps,
    run,
    same_bits,
    started,
    weights,
)

PRIOR = next(trainer for trainer in TRAINERS if trainer.name == "prior")
STEPS = 120
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
GresTypes=gpu
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
NodeName=localhost NodeHostname={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=localhost Default=YES
"""


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    addresses = run(["ip", "-brief", "link", "show", "up"]).stdout
    assert not addresses, "these daemons trust anyone: run `nox -s slurm`, which isolates them"
    run(["ip", "link", "set", "lo", "up"])
    run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"])  # or getaddrinfo sees no IPv4
    folder = tmp_path_factory.mktemp("slurm")
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=host))
    ENV["SLURM_CONF"] = str(folder / "slurm.conf")
    with ExitStack() as daemons:
        for daemon in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "localhost"]):
            daemons.enter_context(started(["sh", "-c", f"exec {shlex.join(daemon)} 2>/dev/null"]))
        wait_until(lambda: "idle" in run(["sinfo"]).stdout)
        yield
        run(["scancel", "--partition", "all"])
        wait_until(lambda: not run(["squeue", "--noheader"]).stdout)


def submit(run_dir, steps):
    """The example script, cut down to this node. Returns the job once it has saved."""
    sizes = ["--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=1", "--gpus-per-node=0"]
    script = [ROOT / "examples/train.sbatch", *PRIOR.training(run_dir, "--max-steps", steps)]
    log = f"--output={run_dir}.log"
    job = run(["sbatch", "--parsable", log, *sizes, *script]).stdout.strip()
    wait_until(lambda: checkpoint_steps(run_dir) or has_ended(job))
    return job


def about(job, field):
    words = run(["scontrol", "show", "job", job]).stdout.split()
    return next(word.partition("=")[2] for word in words if word.startswith(f"{field}="))


def has_ended(job):
    return about(job, "JobState") in ("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT")


def test_the_time_limit_saves_requeues_and_resumes_exactly(tmp_path):
    job = submit(tmp_path / "run", STEPS)
    # SLURM looks at limits twice a minute. Until then the tasks sleep; its warning wakes them.
    run(["scancel", "--signal=STOP", f"{job}.0"])
    run(["scontrol", "update", f"JobId={job}", "TimeLimit=5"])
    wait_until(lambda: about(job, "Restarts") == "1" or has_ended(job))
    run(["scontrol", "update", f"JobId={job}", "TimeLimit=60"])
    wait_until(lambda: has_ended(job))
    log = (tmp_path / "run.log").read_text()
    assert (about(job, "JobState"), about(job, "Restarts")) == ("COMPLETED", "1"), log
    assert "on 2 × cpu" in log and "Stopped and saved" in log and "Resuming" in log
    run(PRIOR.training(tmp_path / "steady", "--max-steps", STEPS, "--nproc", 2))
    assert same_bits(weights(tmp_path / "run"), weights(tmp_path / "steady"))


def test_scancel_saves_and_does_not_requeue(tmp_path):
    job = submit(tmp_path / "run", 1_000_000)
    run(["scancel", job])
    wait_until(lambda: about(job, "Restarts") == "1" or has_ended(job))
    assert (about(job, "JobState"), about(job, "Restarts")) == ("CANCELLED", "0")
    assert "Stopped and saved" in (tmp_path / "run.log").read_text()


@pytest.mark.parametrize(("launcher", "ranks"), [("", 1), ("srun --overlap --ntasks 2", 2)])
def test_an_interactive_shell_is_one_process_until_it_calls_srun(launcher, ranks, tmp_path):
    flags = ["--max-steps", 2, "--collective-timeout", 60]
    line = f"{launcher} {shlex.join(map(str, PRIOR.training(tmp_path / 'run', *flags)))}"
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{line} 2>{tmp_path}/log; exit\n".encode())
    options = {"stdin": terminal, "stdout": terminal, "stderr": terminal, "env": ENV}
    shell = ["srun", "--ntasks=2", "--pty", "bash", "--norc"]
    status = subprocess.run(shell, timeout=TIMEOUT, **options).returncode
    os.close(keyboard), os.close(terminal)
    log = (tmp_path / "log").read_text()
    assert status == 0 and f"on {ranks} × cpu" in log, log
