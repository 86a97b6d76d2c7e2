"""The arguments of each subcommand."""

from dataclasses import dataclass
from typing import Annotated

import tyro

from gencore.settings import Count, DataReading, MachineConfig, PositiveCount


@dataclass(frozen=True)
class Inspect(DataReading):
    """Describe a run, a checkpoint or an export; or say what of some data is usable."""

    data: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="PATH")]
    """A run folder, a checkpoint, an exported file, or whatever a trainer's --data takes."""
    json: bool = False
    """Print one JSON object in place of the summary."""
    dump: str | None = None
    """A new folder for each decoded image as STEM.png, with its captions in STEM.txt."""
    limit: PositiveCount | None = None
    """The most samples to read. Unset: all, but 10,000 of a stream, which may have no end."""


@dataclass(frozen=True)
class Report:
    """Write one page that compares runs: curves, last values, samples and differing settings."""

    runs: Annotated[tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="RUN...")]
    """Run folders, of any packages, finished or not."""
    out: str = "comparison.html"
    """The page to write; or x.csv or x.md, for the table of `-eval`'s scores over seeds."""
    overwrite: bool = False
    """Also replace a file that is not a report."""


@dataclass(frozen=True)
class Cache:
    """Show the size of the cache in $GENCORE_CACHE, which runs share, or clear it."""

    clear: bool = False
    """Delete it. A run that needs it again rebuilds it."""


@dataclass(frozen=True, kw_only=True)
class Doctor(MachineConfig):
    """Show the versions, devices and launcher, and try an all-reduce between ranks."""

    nproc: Count = 0
    """Processes to start on this machine. 0: a launcher's, else one per GPU, or two on a CPU."""
    collective_timeout: PositiveCount = 60
    """Seconds that a rank waits for the others."""
