"""What a run does every so often, beside its steps."""

from collections.abc import Callable
from typing import NamedTuple


class Job(NamedTuple):
    """A preview or a score. `do(step)` is called on every rank, and must change no weights."""

    every: int
    """Steps between calls, of which there is one at the last step too; 0 for never."""
    do: Callable[[int], None]
    also_at: int = 0
    """One more step at which it is due."""
