"""A trainer's command in a process that has its imports done, to allow hundreds of starts."""

import importlib
import multiprocessing
import os
import resource
import signal
import sys
import time
from contextlib import contextmanager

from trainers import ENV, TIMEOUT, TRAINERS

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.checkpoint", *(f"{t.module}.train" for t in TRAINERS)]
)


def _train(module, flags, log, file_limit):
    os.environ.update(ENV)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    if file_limit:  # writes past it fail, as on a full disk
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    sys.argv[1:] = map(str, flags)
    importlib.import_module(f"{module}.cli").train()


@contextmanager
def training(trainer, run_dir, *flags, file_limit=None):
    """The running process. Its `errors()` gives what it has written to standard error."""
    log = run_dir.with_name(f"{run_dir.name}.log")
    arguments = (trainer.module, trainer.training_flags(run_dir, *flags), log, file_limit)
    process = CONTEXT.Process(target=_train, args=arguments)
    process.start()
    process.errors = log.read_text
    try:
        yield process
    finally:
        process.kill()
        process.join()


def train(trainer, run_dir, *flags, status=0, **options):
    with training(trainer, run_dir, *flags, **options) as process:
        process.join(TIMEOUT)
        assert process.exitcode == status, process.errors()
        assert "Traceback" not in process.errors()
        return process.errors()


def wait_until(process, condition):
    """False if the process finished first."""
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        if process.exitcode is not None:
            assert process.exitcode == 0, process.errors()
            return False
        assert time.monotonic() < deadline
        time.sleep(0.0002)
    return True
