"""Messages for people. They go to standard error, so that standard output holds only results."""

import io
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr

from gencore.errors import UserError
from gencore.ranks import find_placement

__all__ = ["muted", "progress", "say", "warn"]

_SECONDS_BETWEEN_LINES = 15
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


@contextmanager
def muted() -> Iterator[None]:
    """For work that is about to be done again, and would say everything twice."""
    with redirect_stderr(io.StringIO()):
        yield


def is_heard() -> bool:
    """Whether this process is the one that speaks for all ranks."""
    try:
        return find_placement().rank == 0
    except UserError:  # which is about to be said
        return True


def printable(text: str) -> str:
    """File names and captions come from users' data, and must not drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def say(message: str, *, every_rank: bool = False) -> None:
    """Print a line above any progress bar; from the main rank only, unless `every_rank`."""
    if every_rank or is_heard():
        write = sys.modules["tqdm"].tqdm.write if "tqdm" in sys.modules else print
        write(printable(message), file=sys.stderr)
        sys.stderr.flush()


def warn(message: str, *, every_rank: bool = False) -> None:
    say(f"warning: {message}", every_rank=every_rank)


@contextmanager
def progress(title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Gives a function that counts work done. Slow work shows a bar, or lines for a log file."""
    from tqdm import tqdm

    done, started, unit = 0, (last_line := time.monotonic()), f" {unit}"
    hidden = None if is_heard() else True  # None hides it where there is no terminal

    def advance(count: int) -> None:
        nonlocal done, last_line
        done += count
        bar.update(count)
        if bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            elapsed = (last_line := time.monotonic()) - started
            say(tqdm.format_meter(done, total, elapsed, ncols=0, prefix=title, unit=unit))

    with tqdm(total=total, desc=title, unit=unit, delay=2, leave=False, disable=hidden) as bar:
        yield advance


def size_text(size: float) -> str:
    """A number of bytes, such as 1.25 GB."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} TB"
