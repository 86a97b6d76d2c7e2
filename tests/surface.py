"""`python tests/surface.py VERSION` records the installed projects' public surface for good.

That is every name in an `__all__` or in the docs' imports, with its parameters in order, and every
flag and config key. Later versions must keep them all: see test_released.py.
"""

import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
import sys

import yaml
from trainers import ROOT, TRAINERS, full_help, run

RECORDS = ROOT / "tests" / "released"
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("*/*/README.md")]
OURS = ("gencore", *(trainer.module for trainer in TRAINERS))


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] in OURS


def parameters(function):
    """As `name`, `name=3` or `*name`. After a lone `*`, only keywords are taken."""

    def text(parameter):
        plain = isinstance(parameter.default, bool | int | float | str | tuple | None)
        if parameter.default is not parameter.empty and not plain:
            parameter = parameter.replace(default=...)
        return str(parameter.replace(annotation=parameter.empty))

    listed = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(p[0] == "*" for p in listed):
            listed.append("*")
        listed.append(text(parameter))
    return listed


def describe(path, thing):
    """`path` and, for a class, its public members, each with its parameters if it has any."""
    is_callable = (inspect.isclass(thing) or inspect.isroutine(thing)) and is_ours(thing)
    try:
        found = {path: parameters(thing) if is_callable else None}
    except ValueError:  # an exception that takes what Python's own do
        found = {path: None}
    if inspect.isclass(thing) and is_ours(thing):
        names = {name for base in filter(is_ours, thing.__mro__) for name in vars(base)}
        if dataclasses.is_dataclass(thing):
            names -= {field.name for field in dataclasses.fields(thing)}
        for name in sorted(names):
            if name == "__call__" or not name.startswith("_"):
                member = getattr(thing, name)
                is_method = inspect.isroutine(member) and is_ours(member) and callable(member)
                found[f"{path}.{name}"] = parameters(member) if is_method else None
    return found


def public_names(module):
    package = importlib.import_module(module)
    inner = [info.name for info in pkgutil.walk_packages(package.__path__, f"{module}.")]
    paths = [
        f"{home}:{name}"
        for home in (module, *inner)
        for name in getattr(importlib.import_module(home), "__all__", ())
    ]
    shown = re.compile(rf"^from ({module}\b[\w.]*) import (.+)", re.MULTILINE)
    for page in PAGES:
        for home, names in shown.findall(page.read_text()):
            paths += [f"{home}:{name.strip()}" for name in names.split(",")]
    found = {}
    for path in sorted(set(paths)):
        found |= describe(path, pkgutil.resolve_name(path))
    return found


def flags_of(*command):
    text = full_help(*command)
    entries = re.findall(r"^│ (-.*?)(?:\s{2,}|│)", text, re.MULTILINE)
    return sorted({flag for entry in entries for flag in re.findall(r"--\w[\w.-]*", entry)})


def record_package(trainer):
    package = importlib.import_module(trainer.module)
    flags = {script: flags_of(script) for script in trainer.scripts}
    originals = (*package.Config.ALIASES, *package.Config.IGNORED)
    flags[f"{trainer.name}-train"] += [f"--{name}" for name in originals]
    presets = {
        name: yaml.safe_load(
            run(trainer.command("train", "--preset", name, "--print-config")).stdout
        )
        for name in package.Config.PRESETS
    }
    for settings in presets.values():
        if str(settings["data"]).startswith("/"):  # derived from the working directory
            del settings["data"]
    loaded = describe("load()", inspect.signature(package.load).return_annotation)
    del loaded["load()"]  # users never construct it
    return {
        "names": public_names(trainer.module),
        "loaded": loaded,
        "flags": flags,
        "presets": presets,
    }


def write(record, path):
    """An entry on each line, so that the file can be read and searched."""
    sections = (
        f'"{section}": {{\n'
        + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        + "\n}"
        for section, entries in record.items()
    )
    path.write_text("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    folder = RECORDS / sys.argv[1]
    folder.mkdir(parents=True)
    tools = {
        f"gencore {name}": flags_of("gencore", name) for name in ("inspect", "report", "doctor")
    }
    write({"names": public_names("gencore"), "flags": tools}, folder / "gencore.json")
    for trainer in TRAINERS:
        write(record_package(trainer), folder / f"{trainer.name}.json")
