"""Command lines: tyro parses our flags, after the original's names have been taken out."""

import io
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import tyro

from gencore.errors import UserError
from gencore.settings.common import CONFIG_FORMAT, RunConfig
from gencore.settings.schema import EmaWidth, checked, flatten, suggest, to_plain, updated
from gencore.settings.yaml_file import read_yaml

T = TypeVar("T")
C = TypeVar("C", bound=RunConfig)


@dataclass(frozen=True)
class _FileFlags:
    config: str | None = None
    """A YAML or JSON file of settings, such as a run's config.yaml. Flags win over it."""
    print_config: bool = False
    """Print the resolved settings and exit."""


@dataclass(frozen=True, kw_only=True)
class ModelChoice:
    """For the commands that read a trained model."""

    model: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="MODEL")]
    """A run folder, an export, owner/name on the Hugging Face Hub, or a file of the original."""
    ema_width: EmaWidth | None = None
    """Mix an average of this width, a share of the run such as 0.1, from the snapshots of a run
    with --post-hoc-ema. Unset: the weights that the run itself gives."""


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

    `--help` and `--print-config` print and exit.
    """
    argv = list(sys.argv[1:] if argv is None else argv)
    defaults = flatten(to_plain(cls()))
    early = {"preset", "data", "config", *cls.ALIASES, *cls.IGNORED, *cls.LAYERED}
    switches = {key for key, value in defaults.items() if isinstance(value, bool)}
    given, argv = _take(argv, early, switches)
    _refuse_unknown(argv, [*defaults, *early, "print_config"])

    file = given.pop("config", None)
    if not isinstance(file, str | None):
        raise UserError("--config takes one file.")
    from_file = _read_layer(cls, cls.find_file(file)) if file is not None else {}
    base = cls.from_layers(from_file, *layers, cls.translate(given))

    unnamed = tyro.conf.arg(name="")
    both: Any = tuple[Annotated[_FileFlags, unnamed], Annotated[cls, unnamed]]  # type: ignore[valid-type]
    file_flags, config = tyro.cli(
        both,
        default=(_FileFlags(), base),
        prog=f"{cls.PACKAGE}-train",
        description=_description(cls),
        args=argv,
    )
    config = config.resolved()
    if file_flags.print_config:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # as --config reads it, whatever the locale
        print(config.to_yaml(), end="")
        raise SystemExit(0)
    return config


def _read_layer(cls: type[RunConfig], path: Path) -> dict[str, Any]:
    values = read_yaml(path)
    versions = values.pop("versions", None)
    if isinstance(versions, dict) and versions.get("format", CONFIG_FORMAT) != CONFIG_FORMAT:
        raise UserError(f"{path} has settings format {versions['format']}. Upgrade {cls.PACKAGE}.")
    try:
        layer = cls.translate(flatten(values))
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
        negated = re.sub(r"(^|\.)no_", r"\1", key)
        if word.startswith("--") and key != "help" and key not in known and negated not in known:
            raise UserError(f"Unknown flag {flag}. {suggest(key, known, _flag)}")


def _keys(cls: Any) -> list[str]:
    keys = []
    for field in fields(cls):
        inner = [f".{key}" for key in _keys(field.type)] if is_dataclass(field.type) else [""]
        keys += [field.name + key for key in inner]
    return keys


def _description(cls: type[RunConfig]) -> str:
    paragraphs = [" ".join((cls.__doc__ or "").split())]
    if cls.ALIASES:
        names = [
            f"--{old} ({_flag(new)})" if new in _keys(cls) else f"--{old}"
            for old, new in cls.ALIASES.items()
            if "." not in old
        ]
        paragraphs.append(f"The original's names work too: {', '.join(names)}.")
    return "\n\n".join(paragraphs)


def _key(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")
