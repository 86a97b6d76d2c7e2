"""Console scripts that parse their arguments first, and only then import torch.

A `target` is written as in pyproject.toml, `module:function`.
"""

import errno
import sys
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name

from gencore.command import command, print_scores
from gencore.commands.flags import EvalFlags, Flags
from gencore.settings import RunConfig, parse_flags, parse_training


def entry_point(flags: type[Flags], target: str) -> Callable[[], None]:
    """A command that calls `target` with its flags. The result of an `-eval` is printed as JSON."""

    @command
    def main() -> None:
        args = parse_flags(flags, Path(sys.argv[0]).name, flags.in_our_words(sys.argv[1:]))
        try:
            if isinstance(args, EvalFlags):
                print_scores(lambda: resolve_name(target)(args))
            else:
                resolve_name(target)(args)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # a failed write names no file
                error.filename = error.filename or getattr(args, "out", None)
            raise

    return main


def training_entry_point(settings: type[RunConfig], target: str) -> Callable[[], None]:
    """A `-train` command, which calls `target` with its settings."""

    @command
    def main() -> None:
        config = parse_training(settings)
        resolve_name(target)(config)

    return main
