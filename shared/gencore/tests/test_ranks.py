import os
import platform
import subprocess
from pathlib import Path

import pytest
import torch

from gencore.errors import UserError
from gencore.processes import open_world
from gencore.ranks import Placement, find_placement, first_host, placements_to_start, process_count
from gencore.settings import MachineConfig

SBATCH = {"SLURM_JOB_ID": "41", "SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_LOCALID": "0"}
SRUN = SBATCH | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3"}
SRUN |= {"SLURM_LOCALID": "1", "SLURM_STEP_NODELIST": "gpu[07-08]", "SLURM_JOB_NODELIST": "a,b"}
TORCHRUN = {"RANK": "5", "WORLD_SIZE": "6", "LOCAL_RANK": "2"}
TORCHRUN |= {"MASTER_ADDR": "head", "MASTER_PORT": "1234"}


def test_torchrun_wins_over_the_srun_that_started_it():
    expected = Placement("torchrun", 5, 6, 2, "head", 1234)
    assert find_placement(TORCHRUN) == find_placement(SRUN | TORCHRUN) == expected


def test_srun_ranks_agree_on_a_port_that_other_steps_and_jobs_do_not_use():
    found = find_placement(SRUN)
    assert found == Placement("srun", 3, 4, 1, "gpu07", found.port)
    assert find_placement(SRUN | {"SLURM_PROCID": "0"}).port == found.port
    for other in ({"SLURM_STEP_ID": "1"}, {"SLURM_JOB_ID": "42"}):
        assert find_placement(SRUN | other).port != found.port
    assert find_placement(SRUN | {"MASTER_PORT": "99"}).port == 99


@pytest.mark.parametrize("step", [None, "4294967290", "-6"])
def test_sbatch_and_salloc_without_srun_are_one_process(step):
    assert find_placement(SBATCH | ({"SLURM_STEP_ID": step} if step else {})) == Placement()


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc")
def test_a_shell_from_srun_is_one_process_but_the_tasks_that_it_starts_are_ranks():
    shell = SRUN | {"SLURM_PTY_PORT": "40123"}
    assert find_placement(shell) == Placement()
    assert find_placement(shell | {"SLURM_TASK_PID": str(os.getpid())}).size == 4
    terminal, other_end = os.openpty()
    for stdin, size in [(other_end, 1), (subprocess.PIPE, 4)]:
        with subprocess.Popen(["sleep", "60"], stdin=stdin) as task:
            found = find_placement(shell | {"SLURM_TASK_PID": str(task.pid)})
            task.kill()
        assert found.size == size
    os.close(terminal), os.close(other_end)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("n1", "n1"),
        ("a-1,b[2-3]", "a-1"),
        ("gpu[007,009-012]-ib,cpu3", "gpu007-ib"),
        ("r[1-2]n[03-04]", "r1n03"),
    ],
)
def test_node_lists(nodes, first):
    assert first_host(nodes) == first


@pytest.mark.parametrize(("rank", "message"), [("6", "rank 6 of 6"), ("x", "RANK must be")])
def test_bad_variables(rank, message):
    with pytest.raises(UserError, match=message):
        find_placement(TORCHRUN | {"RANK": rank})


def test_nproc_with_nodes():
    config = MachineConfig(nproc=2, nnodes=3, node_rank=1, master_address="head", master_port=7)
    assert placements_to_start(config) == [
        Placement("nproc", 2, 6, 0, "head", 7),
        Placement("nproc", 3, 6, 1, "head", 7),
    ]
    assert placements_to_start(MachineConfig()) == []
    with pytest.raises(UserError, match="below --nnodes 2"):
        placements_to_start(MachineConfig(nnodes=2, node_rank=2))


def test_nproc_under_launchers(monkeypatch):
    config = MachineConfig(nproc=2)
    for name, value in SRUN.items():
        monkeypatch.setenv(name, value)
    started = [(place.rank, place.size, place.address) for place in placements_to_start(config)]
    assert started == [(6, 8, "gpu07"), (7, 8, "gpu07")]
    for name, value in TORCHRUN.items():
        monkeypatch.setenv(name, value)
    assert (placements_to_start(config), process_count(config)) == ([], 6)


def test_nproc_in_a_kubeflow_pod_starts_ranks_in_each_pod(monkeypatch):
    for name in TORCHRUN.keys() - {"LOCAL_RANK"}:
        monkeypatch.setenv(name, TORCHRUN[name])
    assert placements_to_start(MachineConfig(nproc=2)) == [
        Placement("nproc", 10, 12, 0, "head", 1234),
        Placement("nproc", 11, 12, 1, "head", 1234),
    ]
    assert (placements_to_start(MachineConfig()), process_count(MachineConfig())) == ([], 6)


def test_a_wrong_network_interface_is_named(monkeypatch, tmp_path):
    variables = Placement(size=2).variables() | {"GENCORE_STORE": str(tmp_path / "store")}
    for name, value in (variables | {"GLOO_SOCKET_IFNAME": "nope"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=r"GLOO_SOCKET_IFNAME, now nope.* has lo"):
        open_world(MachineConfig(device="cpu")).__enter__()


def test_a_second_join_does_not_see_the_first_ones_addresses(monkeypatch, tmp_path):
    from datetime import timedelta

    from gencore.processes import startup

    stores = []
    monkeypatch.setenv(startup.STORE_VARIABLE, str(tmp_path / "store"))
    monkeypatch.setattr(
        startup.dist, "init_process_group", lambda _, store, **__: stores.append(store)
    )
    for _ in range(2):
        startup._join(startup.Placement(size=2), "gloo", timedelta(seconds=1))
    stores[0].set("address", "old")
    assert stores[0].check(["address"]) and not stores[1].check(["address"])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_large_tensors_stay_out_of_the_heap_that_is_never_trimmed():
    with open_world(MachineConfig(device="cpu")):
        tensor = torch.empty(1 << 30, dtype=torch.uint8)  # more than any gap in the heap
    heap = next(
        line for line in Path("/proc/self/maps").read_text().splitlines() if "[heap]" in line
    )
    start, end = (int(edge, 16) for edge in heap.split()[0].split("-"))
    assert not start <= tensor.data_ptr() < end
