"""The command line of `-train`: a preset, then a file, then flags, each translated once."""

import io
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar

import tyro

from gencore.console import say
from gencore.errors import UserError
from gencore.migrations.settings import upgraded_file
from gencore.settings.common import CONFIG_FORMAT, RunConfig
from gencore.settings.flags import flag_of, key_of, unnegated
from gencore.settings.schema import flatten, updated
from gencore.settings.short_help import short_help
from gencore.settings.suggestions import suggest
from gencore.settings.yaml_file import read_yaml

C = TypeVar("C", bound=RunConfig)

_LENGTHS = ("max_steps", "epochs", "time_budget")


@dataclass(frozen=True)
class _FileFlags:
    config: str | None = None
    """A YAML or JSON file of settings, such as a run's config.yaml. Flags win over it."""
    print_config: bool = False
    """Print the resolved settings and exit."""


def parse_training(
    cls: type[C],
    argv: Sequence[str] | None = None,
    *,
    layers: Sequence[Mapping[str, Any]] = (),
) -> C:
    """Resolve preset, `--config` file, `layers` and flags; the later wins.

    `--help`, `--help-all` and `--print-config` print and exit.
    """
    argv, started = sys.argv[1:] if argv is None else argv, time.time()
    _help_if_asked(cls, argv)
    flags = _split(argv)
    own: dict[str, Any] = {
        key: flags.pop(key) for key in ("config", "print_config") if key in flags
    }
    if not isinstance(own.get("config", ""), str):
        raise UserError("--config takes one file.")
    asked, flags = updated(_FileFlags(), own), _as_settings(cls, flags)
    file, unchosen = (
        read_settings_file(cls, cls.find_file(asked.config)) if asked.config else ({}, set())
    )
    if flags.keys() & _LENGTHS:  # a flag's length replaces the file's, of whatever kind
        file = {key: value for key, value in file.items() if key not in (*_LENGTHS, "revisions")}
    unchosen = unchosen.difference(flags, *layers)
    config = cls.from_layers(file, *layers, flags)
    config = config.with_typed({*config.typed_keys()} - unchosen).resolved()
    config.require_one_length()
    if asked.print_config:
        print_configs([config])
    return replace(config, started=started)


def print_configs(configs: Sequence[RunConfig]) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # as --config reads it, whatever the locale
    print("---\n".join(config.to_yaml() for config in configs), end="")
    raise SystemExit(0)


def renamed(
    values: Mapping[str, Any], names: Mapping[str, str], unused: Sequence[str] = ()
) -> dict[str, Any]:
    """`values` with an original's `names` turned into ours, which win, and without its `unused`."""
    if ignored := [key for key in values if key in unused]:
        say(f"Accepted and, as in the original, without effect: {', '.join(ignored)}.")
    theirs = {names[key]: value for key, value in values.items() if key in names}
    return theirs | {k: v for k, v in values.items() if k not in names and k not in ignored}


def other_names(names: Mapping[str, str]) -> str:
    """A paragraph of help on the names that `renamed` takes."""
    listed = (f"--{theirs} ({ours})" for theirs, ours in names.items())
    return f"These names work too: {', '.join(listed)}."


def _help_if_asked(cls: type[RunConfig], argv: Sequence[str]) -> None:
    if "--help-all" in argv or "--help_all" in argv:
        unnamed: Any = tyro.conf.arg(name="")
        both: Any = tuple[Annotated[_FileFlags, unnamed], Annotated[cls, unnamed]]  # type: ignore[valid-type]
        about = f"{' '.join((cls.__doc__ or '').split())}\n\n{cls.EPILOGUE}"
        usual, prog = (_FileFlags(), cls.from_layers()), f"{cls.PACKAGE}-train"
        tyro.cli(both, default=usual, prog=prog, description=about, args=["--help"])
    if "--help" in argv or "-h" in argv:
        print(short_help(cls))
        raise SystemExit(0)


def _split(argv: Sequence[str]) -> dict[str, Any]:
    """Each flag's word, or its several words, or True. An original's flags have no known type."""
    words: dict[str, list[str]] = {}
    latest = None
    for word in argv:
        if word.startswith("--"):
            latest = words[key_of(word)] = word.split("=", 1)[1:]
        elif latest is None:
            raise UserError(f"{word!r} belongs to no flag. Data is given as --data PATH.")
        else:
            latest.append(word)
    return {key: found[0] if len(found) == 1 else found or True for key, found in words.items()}


def _as_settings(cls: type[RunConfig], flags: dict[str, Any]) -> dict[str, Any]:
    defaults = cls().flat()
    for key in [key for key in flags if flags[key] is True and key not in defaults]:
        if (switch := unnegated(key)) in defaults:
            flags = {k: v for k, v in flags.items() if k != key} | {switch: False}
    settings = cls.translate(flags)
    for key, value in settings.items():
        if key.rstrip(".0123456789") not in defaults and key not in defaults:
            known = [*defaults, "config", "print_config", "help_all"]
            raise UserError(f"Unknown flag {flag_of(key)}. {suggest(key, known, flag_of)}")
        if value is True and isinstance(defaults.get(key), list):
            settings[key] = []
    return settings


def read_settings_file(cls: type[RunConfig], path: Path) -> tuple[dict[str, Any], set[str]]:
    """Its settings, and those of them that nobody chose: a file of ours lists every setting."""
    values = read_yaml(path, as_text=True)
    versions, given = values.pop("versions", None), values.pop("given", None)
    stated = str(versions.get("format", 1)) if isinstance(versions, dict) else "1"
    if stated not in map(str, range(1, CONFIG_FORMAT + 1)):
        raise UserError(f"{path} has settings format {stated}. Upgrade {cls.PACKAGE}.")
    try:
        values = flatten(values)
        if versions and stated == "1":
            preset = {"preset": values.get("preset", "demo")}
            values = upgraded_file(values, lambda k, v: k in cls.as_in_preset(preset | {k: v}))
        layer = cls.translate(values)
        as_in_preset = cls.as_in_preset(layer)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    if versions and layer.get("time_budget"):
        layer.pop("max_steps", None)
    return layer, as_in_preset.keys() - set(given or ()) if versions else set()
