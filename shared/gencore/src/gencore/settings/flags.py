"""Command lines: tyro parses our flags, after the original's names have been taken out."""

import io
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar

import tyro

from gencore.errors import UserError
from gencore.settings.common import CONFIG_FORMAT, RunConfig
from gencore.settings.schema import checked, flatten, suggest, updated
from gencore.settings.short_help import short_help
from gencore.settings.yaml_file import read_yaml

T = TypeVar("T")
C = TypeVar("C", bound=RunConfig)

_LENGTHS = ("max_steps", "epochs", "time_budget")


@dataclass(frozen=True)
class _FileFlags:
    config: str | None = None
    """A YAML or JSON file of settings, such as a run's config.yaml. Flags win over it."""
    print_config: bool = False
    """Print the resolved settings and exit."""


def parse_flags(cls: type[T], prog: str, argv: Sequence[str] | None = None) -> T:
    """Parse a command whose arguments are the fields of a frozen dataclass."""
    argv = sys.argv[1:] if argv is None else argv
    _refuse_unknown(argv, _keys(cls))
    return checked(tyro.cli(cls, prog=prog, args=argv))


def parse_training(
    cls: type[C],
    argv: Sequence[str] | None = None,
    *,
    layers: Sequence[Mapping[str, Any]] = (),
) -> C:
    """Resolve preset, `--config` file, `layers` and flags; the later wins.

    `--help`, `--help-all` and `--print-config` print and exit.
    """
    argv = [_renamed(word, cls.SHARED_NAMES) for word in (sys.argv[1:] if argv is None else argv)]
    if "--help-all" in argv or "--help_all" in argv:
        argv = ["--help"]
    elif "--help" in argv or "-h" in argv:
        print(short_help(cls))
        raise SystemExit(0)
    defaults = cls().flat()
    early = {"preset", "data", "config", *_LENGTHS, *cls.ALIASES, *cls.IGNORED, *cls.LAYERED}
    switches = {key for key, value in defaults.items() if isinstance(value, bool)}
    # Switches that may also be None, for which tyro would demand a value.
    optional = {entry.name for entry in fields(cls) if entry.type == bool | None}
    negated = {f"no_{key}": f"{_flag(key)}=False" for key in optional}
    argv = [negated.get(_key(word), word) if word.startswith("--") else word for word in argv]
    given, argv = _take(argv, early | optional, switches)
    _refuse_unknown(argv, [*defaults, *early, *cls.SHARED_NAMES, "print_config", "help_all"])

    file = given.pop("config", None)
    if not isinstance(file, str | None):
        raise UserError("--config takes one file.")
    from_file = _read_layer(cls, cls.find_file(file)) if file is not None else {}
    given = cls.translate(given)
    if given.keys() & _LENGTHS:  # a flag's length replaces the file's, of whatever kind
        from_file = {key: value for key, value in from_file.items() if key not in _LENGTHS}
    base = cls.from_layers(from_file, *layers, given)
    flagged = [_unnegated(_key(word), defaults) for word in argv if word.startswith("--")]

    unnamed = tyro.conf.arg(name="")
    both: Any = tuple[Annotated[_FileFlags, unnamed], Annotated[cls, unnamed]]  # type: ignore[valid-type]
    file_flags, config = tyro.cli(
        both,
        default=(_FileFlags(), base),
        prog=f"{cls.PACKAGE}-train",
        description=_description(cls),
        args=argv,
    )
    config = config.with_typed([*base.typed_keys(), *flagged]).resolved()
    config.require_one_length()
    if file_flags.print_config:
        print_configs([config])
    return config


def print_configs(configs: Sequence[RunConfig]) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # as --config reads it, whatever the locale
    print("---\n".join(config.to_yaml(shared_names=True) for config in configs), end="")
    raise SystemExit(0)


def _read_layer(cls: type[RunConfig], path: Path) -> dict[str, Any]:
    values = read_yaml(path)
    versions = values.pop("versions", None)
    if isinstance(versions, dict) and versions.get("format", CONFIG_FORMAT) != CONFIG_FORMAT:
        raise UserError(f"{path} has settings format {versions['format']}. Upgrade {cls.PACKAGE}.")
    if versions and values.get("time_budget"):  # a file of ours lists every setting
        values.pop("max_steps", None)
    try:
        layer = cls.translate({k: v for k, v in flatten(values).items() if k != "source.reader"})
        updated(cls(), layer)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return layer


def _take(
    argv: Sequence[str], names: Collection[str], switches: Collection[str]
) -> tuple[dict[str, Any], list[str]]:
    """Split off the flags in `names`, and any switch that is given a value (`--compile false`)."""
    groups: list[list[str]] = [[]]
    for word in argv:
        if word.startswith("--") or word == "-h":
            groups.append([])
        groups[-1].append(word)
    taken: dict[str, Any] = {}
    rest = groups[0]
    for group in groups[1:]:
        flag, *values = [*group[0].split("=", 1), *group[1:]]
        key = _key(flag)
        if key in names or (key in switches and values):
            taken[key] = values[0] if len(values) == 1 else values or True
        else:
            rest += group
    return taken, rest


def _refuse_unknown(argv: Sequence[str], known: Collection[str]) -> None:
    for word in argv:
        if word == "--":
            return
        flag = word.partition("=")[0]
        key = _key(flag)
        if word.startswith("--") and key != "help" and _unnegated(key, known) not in known:
            raise UserError(f"Unknown flag {flag}. {suggest(key, known, _flag)}")


def _keys(cls: Any) -> list[str]:
    keys = []
    for entry in fields(cls):
        inner = [f".{key}" for key in _keys(entry.type)] if is_dataclass(entry.type) else [""]
        keys += [entry.name + key for key in inner]
        for note in getattr(entry.type, "__metadata__", ()):  # tyro.conf.arg(aliases=...)
            keys += map(_key, getattr(note, "aliases", None) or ())
    return keys


def _description(cls: type[RunConfig]) -> str:
    paragraphs = [" ".join((cls.__doc__ or "").split())]
    if cls.SHARED_NAMES:
        names = [f"{_flag(name)} ({_flag(key)})" for name, key in cls.SHARED_NAMES.items()]
        paragraphs.append(f"As in the other packages: {', '.join(names)}.")
    if cls.ALIASES:
        names = [
            f"--{old} ({_flag(new)})" if new in _keys(cls) else f"--{old}"
            for old, new in cls.ALIASES.items()
            if "." not in old
        ]
        paragraphs.append(f"The original's names work too: {', '.join(names)}.")
    return "\n\n".join(paragraphs)


def _renamed(word: str, names: Mapping[str, str]) -> str:
    _, equals, value = word.partition("=")
    is_named = word.startswith("--") and _key(word) in names
    return _flag(names[_key(word)]) + equals + value if is_named else word


def _unnegated(key: str, known: Collection[str]) -> str:
    return key if key in known else re.sub(r"(^|\.)no_", r"\1", key)


def _key(flag: str) -> str:
    return flag.partition("=")[0].lstrip("-").replace("-", "_")


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")
