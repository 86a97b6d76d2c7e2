"""Command lines that tyro parses into a dataclass, and the spelling of flags."""

import re
import sys
from collections.abc import Collection, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import tyro

from gencore.errors import UserError
from gencore.settings.schema import checked
from gencore.settings.suggestions import suggest

T = TypeVar("T")


def parse_flags(cls: type[T], prog: str, argv: Sequence[str] | None = None) -> T:
    """Parse a command whose arguments are the fields of a frozen dataclass."""
    argv = sys.argv[1:] if argv is None else argv
    _refuse_unknown(argv, _keys(cls))
    return checked(tyro.cli(cls, prog=prog, args=argv))


def _refuse_unknown(argv: Sequence[str], known: Collection[str]) -> None:
    for word in argv:
        if word == "--":
            return
        flag = word.partition("=")[0]
        key = key_of(flag)
        if word.startswith("--") and key != "help" and not {key, unnegated(key)} & {*known}:
            raise UserError(f"Unknown flag {flag}. {suggest(key, known, flag_of)}")


def _keys(cls: Any) -> list[str]:
    keys = []
    for entry in (entry for entry in fields(cls) if entry.compare):
        inner = [f".{key}" for key in _keys(entry.type)] if is_dataclass(entry.type) else [""]
        keys += [entry.name + key for key in inner]
        for note in getattr(entry.type, "__metadata__", ()):  # tyro.conf.arg(aliases=...)
            keys += map(key_of, getattr(note, "aliases", None) or ())
    return keys


def unnegated(key: str) -> str:
    return re.sub(r"(^|\.)no_", r"\1", key)


def key_of(flag: str) -> str:
    return flag.partition("=")[0].lstrip("-").replace("-", "_")


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")
