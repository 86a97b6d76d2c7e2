"""The command line of training: our flags, with Hydra's arguments among them."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gencore import UserError
from gencore.settings import parse_training, print_configs, read_yaml
from mdt_latent.config import Config

_OVERRIDE = re.compile(r"[+~]{0,2}[\w./@-]+=|~[\w./@]+$")
_FOLDER_FLAGS = ("--config-dir", "--config-path", "-cd", "-cp")
_NAME_FLAGS = ("--config-name", "-cn")


@dataclass
class Arguments:
    flags: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    folder: Path | None = None
    name: str | None = None
    file: Path | None = None
    """A --config file that is written in the original's keys."""
    multirun: bool = False
    has_own_base: bool = False
    """A preset or a file of ours is named, so of the built-in tree only the overrides count."""


def parse_jobs(argv: Sequence[str]) -> list[Config]:
    """The settings of each run: one, unless --multirun sweeps. May print and exit."""
    if asks_for_help := [word for word in argv if word in ("--help-all", "--help", "-h")]:
        parse_training(Config, asks_for_help)
    args = _split(argv)
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    launcher = {} if precision == "no" else {"precision": precision}
    if not (args.overrides or args.folder or args.name or args.file):
        return [parse_training(Config, args.flags, layers=[launcher])]

    from mdt_latent.original.hydra import compose_jobs

    flags = [flag for flag in args.flags if flag.replace("_", "-") != "--print-config"]
    names, configs = [], []
    for name, values in compose_jobs(args):
        layers: list[dict[str, Any]] = [Config.translate(values), launcher]
        names.append(name)
        configs.append(parse_training(Config, flags, layers=layers))
    # A folder follows from its own job alone, so that a sweep can be resumed, and widened.
    configs = [
        replace(config, run_dir=os.path.join(config.run_dir, name)) if name else config
        for name, config in zip(names, configs, strict=True)
    ]
    if len({config.run_dir for config in configs}) < len(configs):
        raise UserError("Some jobs of this sweep would share a folder. Give each its own run_name.")
    if flags != args.flags:
        print_configs(configs)
    return configs


def _split(argv: Sequence[str]) -> Arguments:
    args, words, awaits_value = Arguments(), iter(argv), False
    for word in words:
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-")
        if flag in (*_FOLDER_FLAGS, *_NAME_FLAGS, "--config"):
            if not (value := value if equals else next(words, "")):
                raise UserError(f"{flag} needs a value.")
            _take_place(args, flag, value)
        elif word in ("-m", "--multirun"):
            args.multirun = True
        elif not awaits_value and not word.startswith("-") and _OVERRIDE.match(word):
            args.overrides.append(word)
        else:
            args.flags.append(word)
            args.has_own_base |= flag == "--preset"
            awaits_value = word.startswith("--") and not equals and not _is_switch(flag)
            continue
        awaits_value = False
    return args


def _take_place(args: Arguments, flag: str, value: str) -> None:
    path = Path(value).expanduser()
    if flag in _FOLDER_FLAGS:
        args.folder = path
    elif flag in _NAME_FLAGS:
        args.name = value
    elif read_yaml(path).keys() & {"defaults", "dataset", "train"}:
        args.file = path
    else:
        args.flags.append(f"--config={value}")
        args.has_own_base = True


def _is_switch(flag: str) -> bool:
    key = re.sub(r"(^|\.)no_", r"\1", flag[2:].replace("-", "_"))
    return key == "print_config" or isinstance(Config().flat().get(key), bool)
