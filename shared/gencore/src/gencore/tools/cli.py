"""`gencore SUBCOMMAND`. Arguments are parsed before anything heavy is imported."""

import sys
from dataclasses import dataclass, field

import tyro

from gencore import UserError
from gencore.command import command
from gencore.data import DataOptions
from gencore.settings import PositiveCount, parse_flags


@dataclass(frozen=True)
class Inspect:
    """Read data as a trainer would, and say what is usable and what is skipped."""

    data: tyro.conf.Positional[str]
    """Whatever a trainer's --data takes."""
    json: bool = False
    """Print one JSON object in place of the summary."""
    dump: str | None = None
    """A new folder for each decoded image as STEM.png, with its captions in STEM.txt."""
    limit: PositiveCount | None = None
    """The most samples to read. Unset: all, but 10,000 of a stream, which may have no end."""
    source: DataOptions = field(default_factory=DataOptions)
    """How the data is read."""


SUBCOMMANDS = {"inspect": Inspect}


@command
def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print("usage: gencore SUBCOMMAND [--help]\n")
        print("\n".join(f"{name:8} {cls.__doc__}" for name, cls in SUBCOMMANDS.items()))
        return
    if name not in SUBCOMMANDS:
        raise UserError(f"gencore has no subcommand {name}. Choose from {', '.join(SUBCOMMANDS)}.")
    settings = parse_flags(Inspect, "gencore inspect", arguments)
    from gencore.tools.inspect_data import inspect_data

    inspect_data(settings)
