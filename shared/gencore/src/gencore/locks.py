"""One writer to a folder. The kernel holds the lock, so a killed job leaves no stale one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from gencore.console import warn
from gencore.errors import UserError

__all__ = ["LOCK_NAME", "folder_lock"]

LOCK_NAME = ".lock"
_PATIENCE_SECONDS = 3.0  # a job that was just killed may take a moment to let go


@contextmanager
def folder_lock(folder: Path) -> Iterator[None]:
    """Create `folder` and keep other jobs out of it. Call it on one rank only."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / LOCK_NAME).open("a").close()
    except OSError as error:
        raise UserError(
            f"Cannot write to the folder {folder}: {error.strerror}. Choose another folder."
        ) from error
    # A soft lock is only a file, which would outlive a killed job.
    lock = FileLock(folder / LOCK_NAME, timeout=_PATIENCE_SECONDS, fallback_to_soft=False)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(
            f"{folder} is in use by another job. Wait for it, stop it, or choose another folder."
        ) from None
    except OSError as error:
        warn(f"{folder} cannot be locked ({error.strerror}); start only one job on it.")
    try:
        yield
    finally:
        lock.release()
