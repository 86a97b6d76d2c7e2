"""Reading ahead in worker processes that outlast a stop signal but never their parent."""

import multiprocessing
import multiprocessing.util
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from gencore.data.loader.collate import Chunk
from gencore.errors import RunError, UserError

Read = Callable[[int, int], Iterator[Chunk]]
"""Yields the chunks of one worker, given its number and how many there are. Picklable."""

_START_METHOD = "fork" if sys.platform == "linux" else "spawn"
# Schedulers and Ctrl-C signal the whole group, while the parent still has a step to finish.
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_POLL_SECONDS = 0.1


def read_ahead(read: Read, workers: int, device: torch.device) -> Generator[Chunk, None, None]:
    """The workers' chunks in turn, until this is closed. With no workers, reads in this process."""
    if workers < 0:
        raise UserError(f"workers is {workers}. Use 0 to read in the main process, or more.")
    if not workers:
        for chunk in read(0, 1):
            yield chunk.pin_memory() if device.type == "cuda" else chunk
        return
    dismissed = multiprocessing.get_context(_START_METHOD).RawValue("b", 0)
    # Also runs at exit, before multiprocessing would wait for workers that ignore its SIGTERM.
    dismiss = multiprocessing.util.Finalize(None, setattr, (dismissed, "value", 1), exitpriority=0)
    chunks = _start(read, workers, device, dismissed)
    try:
        for sent in chunks:
            if isinstance(sent, Exception):
                raise sent
            yield pickle.loads(sent) if isinstance(sent, bytes) else sent
    finally:
        dismiss()
        chunks._shutdown_workers()


def _start(read: Read, workers: int, device: torch.device, dismissed: Any) -> Any:
    # Workers inherit the mask, which shields them until they have set their own handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        with warnings.catch_warnings():
            # Workers that wait on a network may well outnumber the cores.
            warnings.filterwarnings("ignore", "This DataLoader will create")
            loader = DataLoader(
                _Dataset(read),
                batch_size=None,
                num_workers=workers,
                pin_memory=device.type == "cuda",
                worker_init_fn=partial(_set_up_worker, os.getpid(), dismissed),
                multiprocessing_context=_START_METHOD,
                generator=torch.Generator(),  # or it would draw from the global one
            )
            return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _Dataset(IterableDataset):
    def __init__(self, read: Read) -> None:
        self._read = read

    def __iter__(self) -> Iterator[Chunk | bytes | Exception]:
        worker = get_worker_info()
        assert worker is not None
        try:
            yield from map(_for_the_parent, self._read(worker.id, worker.num_workers))
        except (UserError, RunError) as error:
            yield error  # if raised, torch would put a traceback into its message


def _for_the_parent(chunk: Chunk) -> Chunk | bytes:
    """Tensors travel through shared memory. Where that is full, they take the slower pipe."""
    tensors = [value for value in chunk.batch.values() if torch.is_tensor(value)]
    size = sum(tensor.nbytes for tensor in tensors)
    with suppress(RuntimeError):  # Left to the queue's own thread, this failure would be a hang.
        if not os.path.isdir("/dev/shm") or shutil.disk_usage("/dev/shm").free > 2 * size:
            for tensor in tensors:
                tensor.share_memory_()
            return chunk
    return pickle.dumps(chunk)


def _set_up_worker(parent: int, dismissed: Any, _worker: int) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    sys.excepthook = _report_unless_disconnected
    threading.Thread(target=_leave_when_unwanted, args=(parent, dismissed), daemon=True).start()


def _report_unless_disconnected(kind: type[BaseException], *details: Any) -> None:
    """A parent killed while it takes over a batch would leave a worker's traceback in the log."""
    if not issubclass(kind, ConnectionError | EOFError):
        sys.__excepthook__(kind, *details)


def _leave_when_unwanted(parent: int, dismissed: Any) -> None:
    """Runs beside the worker's own thread, which may be stuck in a read."""
    while os.getppid() == parent and not dismissed.value:
        time.sleep(_POLL_SECONDS)
    time.sleep(2 * _POLL_SECONDS)  # lets the parent finish receiving a batch
    os._exit(0)
