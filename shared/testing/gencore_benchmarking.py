"""For the benchmarks: what a case is. `benchmarks/run.py` in the repository measures them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gencore.processes import World
from gencore.settings import RunConfig

Scale = Literal["tiny", "cpu", "gpu"]
"""tiny only proves that a case runs; cpu takes seconds a step on a laptop; gpu is the full size."""


@dataclass(frozen=True)
class Bench:
    """What one side of a case is built with, in a process of its own."""

    world: World
    """Ours has gone through `open_world`; a baseline's has torch's settings as they come."""
    config: RunConfig
    """The device, the precision and `compile`, for `distribute`."""
    folder: Path
    """Scratch space that the sides of a case share."""


Step = Callable[[], object]
Side = Callable[[Bench], Step]


@dataclass(frozen=True, kw_only=True)
class Case:
    """One piece of work done in several ways, on the same sizes, precision and data."""

    name: str
    about: str
    """The model's size and the batch, for the table."""
    samples: int
    """How many one step handles."""
    ours: Side
    baselines: Mapping[str, Side]
    """One that raises ModuleNotFoundError for a library that is absent is reported as left out."""
    targets: Mapping[str, float] = field(default_factory=dict)
    """The ratio of speeds that we aim for, by baseline."""
    compiles: bool = False
    """Whether ours is measured with `compile` too."""
    prepare: Callable[[Path], object] | None = None
    """Writes what the sides read into their folder."""
    between: bool = False
    """Whether each step returns a function that finishes its work off the clock."""
