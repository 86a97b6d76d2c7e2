"""Commands in forks of one process that has imported torch, which spares each of them 5 s.

A fork may change torch for good or open a GPU, and the commands need not be installed.
"""

import multiprocessing
import pkgutil
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

from trainers import TIMEOUT, TRAINERS

SCRIPTS = {name: entry for trainer in TRAINERS for name, entry in trainer.scripts.items()}
SCRIPTS["gencore"] = "gencore.tools.cli:main"

_context = multiprocessing.get_context("forkserver")
_PRELOADED = ["pytest", "torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"]
_context.set_forkserver_preload([*_PRELOADED, *(f"{t.module}.train" for t in TRAINERS)])


def in_forks(function, *argument_lists):
    """The results of `function(*arguments)` for each list, all at once and each in a new fork."""
    with ProcessPoolExecutor(len(argument_lists), _context, max_tasks_per_child=1) as pool:
        calls = [pool.submit(function, *arguments) for arguments in argument_lists]
        return [call.result(TIMEOUT) for call in calls]


def in_fork(function, *arguments):
    return in_forks(function, arguments)[0]


def run_here(command, status=0):
    """Gives the command's standard output and its standard error."""
    sys.argv = list(map(str, command))
    with redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as err:
        try:
            code = pkgutil.resolve_name(SCRIPTS[Path(sys.argv[0]).name])()
        except SystemExit as exit:
            code = exit.code
    assert (code or 0) == status, err.getvalue()
    return out.getvalue(), err.getvalue()
