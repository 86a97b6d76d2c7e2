"""One writer to a folder. The kernel holds the lock, so a killed job leaves no stale one."""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gencore.console import warn
from gencore.errors import UserError

__all__ = ["LOCK_NAME", "folder_lock"]

LOCK_NAME = ".lock"
_PATIENCE_SECONDS = 3.0
# A process never conflicts with its own POSIX lock, so those it holds are tracked here.
_held: set[Path] = set()


@contextmanager
def folder_lock(folder: Path) -> Iterator[None]:
    """Create `folder` and keep other jobs out of it. Call it on one rank only."""
    path = folder.resolve() / LOCK_NAME
    if path in _held:
        raise _in_use(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise UserError(
            f"Cannot write to the folder {folder}: {error.strerror}. Choose another folder."
        ) from error
    try:
        _acquire(descriptor, folder)
        _held.add(path)
        yield
    finally:
        _held.discard(path)
        os.close(descriptor)


def _acquire(descriptor: int, folder: Path) -> None:
    # A job that was just killed may take a moment to let go.
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                warn(f"{folder} cannot be locked ({error.strerror}); start only one job on it.")
                return
        if time.monotonic() > deadline:
            raise _in_use(folder)
        time.sleep(0.1)


def _in_use(folder: Path) -> UserError:
    return UserError(
        f"{folder} is in use by another job. Wait for it, stop it, or choose another folder."
    )
