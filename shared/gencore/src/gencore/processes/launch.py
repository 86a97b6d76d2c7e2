"""`--nproc`: start this machine's ranks, and end as they end, with one message.

torchrun cannot serve here: it exits 1 whether a rank met bad input or stopped after saving.
"""

import functools
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

from gencore.command import handling_stop_signals
from gencore.errors import RunError, Stopped, UserError
from gencore.locks import scratch_folder
from gencore.ranks import Placement, placements_to_start
from gencore.settings import MachineConfig

Work = TypeVar("Work", bound=Callable[..., Any])

STORE_VARIABLE = "GENCORE_STORE"
# After one rank fails, the others get this long to finish a save or to give their own reason.
_GRACE_SECONDS = 10


def on_every_rank(work: Work) -> Work:
    """Run `work(config, ...)` in `config.nproc` processes, and return the first one's result."""

    @functools.wraps(work)
    def launch(config: MachineConfig, *more: Any, **named: Any) -> Any:
        placements = placements_to_start(config)
        if not placements:
            return work(config, *more, **named)
        import cloudpickle  # unlike pickle, it carries what a script or a notebook defines

        # The folder is private to this user, and only these processes write its pickles.
        with scratch_folder() as folder:
            job = pickle.dumps(sys.path) + cloudpickle.dumps(
                functools.partial(launch, config, *more, **named)
            )
            (folder / "job").write_bytes(job)
            return _run_ranks(folder, placements)

    return cast(Work, launch)


def _run_ranks(folder: Path, placements: Sequence[Placement]) -> Any:
    ranks: list[subprocess.Popen[bytes]] = []
    signals: list[int] = []

    def forward(number: int, _frame: object) -> None:
        signals.append(number)
        for rank in ranks:
            rank.send_signal(number)

    with handling_stop_signals(forward):
        try:
            for placement in placements:
                ranks.append(_start(folder, placement, len(placements)))
            if signals:
                raise Stopped(Stopped.UNSAVED)
            _wait(ranks)
            statuses = [rank.poll() for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
                rank.communicate()
    return _outcome(folder, placements, statuses, signals)


def _start(folder: Path, placement: Placement, local_size: int) -> subprocess.Popen[bytes]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    env = {"OMP_NUM_THREADS": str(max(1, cores // local_size))}
    if placement.size == local_size:  # one machine needs no fixed port and no network
        env[STORE_VARIABLE] = str(folder / "store")
        env["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    env |= {**os.environ, **placement.variables(), "LOCAL_WORLD_SIZE": str(local_size)}
    # -P: a folder named like a package in the working directory must not shadow it.
    command = [sys.executable, "-P", "-m", "gencore.processes.rank_main", str(folder)]
    return subprocess.Popen(command, env=env, stdin=subprocess.PIPE)


def _wait(ranks: Sequence[subprocess.Popen[bytes]]) -> None:
    deadline = float("inf")
    while time.monotonic() < deadline:
        statuses = [rank.poll() for rank in ranks]
        if None not in statuses:
            return
        if any(status not in (None, 0) for status in statuses):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        time.sleep(0.05)


def _outcome(
    folder: Path,
    placements: Sequence[Placement],
    statuses: Sequence[int | None],
    signals: Sequence[int],
) -> Any:
    """The result, or the failure that came first: the others are ranks losing their peer."""
    files = sorted(folder.glob("outcome-*"), key=lambda file: file.stat().st_mtime_ns)
    outcomes = {file.name: pickle.loads(file.read_bytes()) for file in files}
    if all(status == 0 for status in statuses):
        return outcomes[f"outcome-{placements[0].rank}"][1]
    for kind in (UserError, RunError, Stopped):
        for name, message in outcomes.values():
            if name == kind.__name__:
                raise kind(message)
    for placement, status in zip(placements, statuses, strict=True):
        if status is not None and status < 0:
            if -status in signals:  # it was still starting, with nothing to save
                raise Stopped(Stopped.UNSAVED)
            raise RunError(
                f"Rank {placement.rank} was killed by {signal.Signals(-status).name}, perhaps for "
                "lack of memory. Run the same command to go on from what was saved."
            )
    crashes = [message for name, message in outcomes.values() if name == "crash"]
    if signals and not crashes:
        raise Stopped(Stopped.UNSAVED)
    raise RunError(crashes[0] if crashes else f"The ranks exited with statuses {statuses}.")
