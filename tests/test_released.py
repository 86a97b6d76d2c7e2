"""What a release made public still works: see surface.py, which recorded it."""

import importlib
import itertools
import json
import pkgutil

import pytest
import tyro
import yaml
from surface import RECORDS, parameters
from trainers import TRAINERS, flattened

PROJECTS = ["gencore", *(trainer.name for trainer in TRAINERS)]
every_project = pytest.mark.projects(*PROJECTS)


def recorded(project, section):
    records = [json.loads(path.read_text()) for path in RECORDS.glob(f"*/{project}.json")]
    assert records, "record the release with tests/surface.py"
    return [entry for record in records for entry in record[section].items()]


def serves(now, then):
    """Whether every call that suited the parameters `then` means the same with those `now`."""
    ordered = list(itertools.takewhile(lambda parameter: not parameter.startswith("*"), then))
    # A parameter that was required may have gained a default.
    kept = [p if p in then else p.partition("=")[0] for p in now]
    required = [p for p in now if p not in then and "=" not in p and not p.startswith("*")]
    return kept[: len(ordered)] == ordered and set(then) - {"*"} <= set(kept) and not required


def broken(entries, resolve):
    found = {}
    for path, then in entries:
        try:
            thing = resolve(path)
        except (ImportError, AttributeError):
            found[path] = "is gone"
            continue
        if then is not None and not serves(parameters(thing), then):
            found[path] = f"took {then} and takes {parameters(thing)}"
    return found


def test_the_comparison_tells_a_break_from_an_addition():
    then = ["a", "b=1", "*", "c=2"]
    assert serves(["a=0", "b=1", "d=3", "*", "e=4", "c=2"], then)
    for now in ("b=1 a * c=2", "a * b=1 c=2", "a b=2 * c=2", "a b=1", "a b=1 * c=2 d", "a b=1 * c"):
        assert not serves(now.split(), then), now


@every_project
@pytest.mark.parametrize("project", PROJECTS)
def test_released_names_keep_their_parameters(project):
    assert broken(recorded(project, "names"), pkgutil.resolve_name) == {}


def test_a_loaded_model_keeps_its_methods(trainer):
    model = importlib.import_module(trainer.module).load(trainer.folder / "tests/stored/0.1.0/run")
    entries = recorded(trainer.name, "loaded")
    assert broken(entries, lambda path: getattr(type(model), path.partition(".")[2])) == {}


@every_project
@pytest.mark.parametrize("project", PROJECTS)
def test_released_flags_are_known(project, call, monkeypatch):
    def reached(*arguments, **options):
        raise SystemExit(2)

    monkeypatch.setattr(tyro, "cli", reached)  # unknown flags are refused before it
    for command, flags in recorded(project, "flags"):
        errors = {f: call([*command.split(), f"{f}=1"], 2).err for f in (*flags, "--unheard-of")}
        assert [flag for flag in errors if "Unknown" in errors[flag]] == ["--unheard-of"]


def test_released_settings_files_keep_every_value(trainer, call, tmp_path):
    for name, settings in recorded(trainer.name, "presets"):
        (tmp_path / "config.yaml").write_text(json.dumps(settings))
        del settings["versions"]
        # The research recipe never changes, so its name alone gives the same values.
        for flags in [["--config", tmp_path / "config.yaml"]] + [["--preset", name]] * (
            name == "original"
        ):
            now = yaml.safe_load(call(trainer.command("train", *flags, "--print-config")).out)
            then, now = flattened(settings), flattened(now)
            assert {key: now[key] for key in then} == then
