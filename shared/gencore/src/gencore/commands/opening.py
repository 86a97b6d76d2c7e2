"""How a command begins: with its ranks joined, and its model or its unfinished cache at hand."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch

from gencore.commands.flags import ModelChoice, PrepareFlags
from gencore.processes import World, open_world
from gencore.runs.sample_lists import options_to_continue

P = TypeVar("P")
F = TypeVar("F", bound=PrepareFlags)


def load_model(args: ModelChoice, load: Callable[..., P], device: str | torch.device = "cpu") -> P:
    """Calls a package's `load`, with each flag that is named like one of its keywords."""
    parameters = inspect.signature(load).parameters.values()
    names = [one.name for one in parameters if one.kind is one.KEYWORD_ONLY]
    return load(args.model, device, **args.given(*(n for n in names if hasattr(args, n))))


@contextmanager
def opened(args: Any, load: Callable[..., P]) -> Iterator[tuple[P, World]]:
    """The pipeline of `args.model` on the device of `args`, and this process among the ranks."""
    with open_world(args.machine()) as world:
        yield load_model(args, load, world.device), world


@contextmanager
def preparing(args: F, *manifest: str) -> Iterator[tuple[F, World]]:
    """`args` with the data options that the cache in `--out` was begun with, and the ranks."""
    args = replace(args, source=options_to_continue(args.out, args.source, *manifest))
    with open_world(args) as world:
        yield args, world
