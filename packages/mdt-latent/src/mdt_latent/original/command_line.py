"""The command line of training: our flags, with Hydra's arguments among them."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gencore import UserError
from gencore.console import say
from gencore.settings import parse_training, print_configs, read_yaml
from mdt_latent.config import Config
from mdt_latent.original.settings import Arguments

_OVERRIDE = re.compile(r"[+~]{0,2}[\w./@-]+=|~[\w./@]+$")
_FOLDER_FLAGS = ("--config-dir", "--config-path", "-cd", "-cp")
_NAME_FLAGS = ("--config-name", "-cn")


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


def run_jobs(configs: Sequence[Config], train: Callable[[Config], object]) -> None:
    for number, config in enumerate(configs, start=1):
        if len(configs) > 1:
            say(f"Job {number} of {len(configs)}: {config.run_dir}")
        # Only the first job's time budget pays for the command's start.
        train(config if number == 1 else replace(config, started=None))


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
