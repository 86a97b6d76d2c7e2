"""Which rank this process is, from the variables that its launcher set."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gencore.errors import UserError

# SLURM numbers its batch, extern and interactive steps from the top of the 32-bit range.
_LAST_SRUN_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Placement:
    launcher: str = "none"
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    address: str = "127.0.0.1"
    port: int = 29500

    def variables(self) -> dict[str, str]:
        """The placement as torch.distributed and device plugins read it."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.size),
            "LOCAL_RANK": str(self.local_rank),
            "MASTER_ADDR": self.address,
            "MASTER_PORT": str(self.port),
        }


def find_placement(env: Mapping[str, str] = os.environ) -> Placement:
    """torchrun and accelerate set torch's own variables, which win over an enclosing srun's."""
    if "RANK" in env and "WORLD_SIZE" in env:
        # Kubeflow numbers its pods this way, and leaves it to each to start its own ranks.
        launcher, address, port = "torchrun" if "LOCAL_RANK" in env else "pod", "127.0.0.1", 29500
        rank, size = _number(env, "RANK"), _number(env, "WORLD_SIZE")
        local_rank = _number(env, "LOCAL_RANK")
    elif _started_by_srun(env):
        nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST")
        launcher, address = "srun", first_host(nodes or env.get("SLURM_NODELIST", "127.0.0.1"))
        # Jobs and steps that share a node must not share a port.
        port = 15000 + (_number(env, "SLURM_JOB_ID") * 7 + _number(env, "SLURM_STEP_ID")) % 15000
        rank, local_rank = _number(env, "SLURM_PROCID"), _number(env, "SLURM_LOCALID")
        size = _number(env, "SLURM_STEP_NUM_TASKS", _number(env, "SLURM_NTASKS", 1))
    else:
        return Placement()
    if not 0 <= rank < size:
        raise UserError(f"The environment makes this rank {rank} of {size}. Check its launcher.")
    address, port = env.get("MASTER_ADDR", address), _number(env, "MASTER_PORT", port)
    return Placement(launcher, rank, size, local_rank, address, port)


def placements_to_start(config: Any) -> list[Placement]:
    """The ranks that this process must start for a `MachineConfig`; none if it is a rank."""
    found = find_placement()
    if found.launcher == "torchrun" or config.nproc * config.nnodes == 1:
        return []
    if found.launcher in ("srun", "pod") and config.nnodes == 1:  # one for each node
        node, nodes, address, port = found.rank, found.size, found.address, found.port
    else:
        node, nodes = config.node_rank, config.nnodes
        address, port = config.master_address, config.master_port
    if node >= nodes:
        raise UserError(f"--node-rank counts from 0, so it must be below --nnodes {nodes}.")
    return [
        Placement("nproc", node * config.nproc + local, nodes * config.nproc, local, address, port)
        for local in range(config.nproc)
    ]


def process_count(config: Any) -> int:
    return (placements_to_start(config) or [find_placement()])[0].size


def first_host(node_list: str) -> str:
    """The first name in a SLURM host list, such as `gpu[07-09,12]-ib,cpu3`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _started_by_srun(env: Mapping[str, str]) -> bool:
    """An sbatch script sees SLURM_PROCID too, although no other task is running."""
    if "SLURM_PROCID" not in env or _is_in_pty_shell(env):
        return False
    if "SLURM_STEP_ID" in env:
        return 0 <= _number(env, "SLURM_STEP_ID") <= _LAST_SRUN_STEP
    return "SLURM_STEP_NODELIST" in env or "MASTER_ADDR" in env


def _is_in_pty_shell(env: Mapping[str, str]) -> bool:
    """A shell from `srun --pty bash` counts as one of several tasks, but runs its commands alone.

    Tasks that it starts with srun inherit SLURM_PTY_PORT. Their input is no terminal.
    """
    task = env.get("SLURM_TASK_PID")
    if "SLURM_PTY_PORT" not in env or task == str(os.getpid()):
        return False
    stdin = f"/proc/{task}/fd/0"
    return not os.path.islink(stdin) or os.readlink(stdin).startswith("/dev/pts/")


def _number(env: Mapping[str, str], name: str, default: int = 0) -> int:
    try:
        return int(env.get(name, default))
    except ValueError:
        raise UserError(f"The variable {name} must be a number, not {env[name]!r}.") from None
