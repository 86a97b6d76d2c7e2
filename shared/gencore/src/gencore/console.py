"""Messages for people. They go to standard error, so that standard output holds only results."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

from gencore.errors import UserError
from gencore.ranks import find_placement

__all__ = ["muted", "say", "warn"]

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


def size_text(size: float) -> str:
    """A number of bytes, such as 1.25 GB."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} TB"
