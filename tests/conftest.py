import os
import sys
import time
from importlib.metadata import entry_points
from types import SimpleNamespace

import pytest
from trainers import ENV, STEPS, TRAINERS, run

from gencore.training import Updater
from gencore_pytest import SELECTION, is_listed

os.environ.update(ENV)  # for the commands that run in this process

# A package's tests stay in one process, so that they share its finished runs.
EACH = [pytest.param(t, id=t.name, marks=pytest.mark.xdist_group(t.name)) for t in TRAINERS]


def pytest_addoption(parser):
    parser.addoption("--project", help="only this package's tests; gencore: those of no package")


@pytest.hookimpl(tryfirst=True)  # before `-m nightly` chooses
def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if trainer_of(item) in (None, *able_trainers(item))]
    for item in items:
        is_a_repeat = trainer_of(item) and trainer_of(item) is not able_trainers(item)[0]
        if is_a_repeat and not is_listed(item, SELECTION["each_package"]):
            item.add_marker("nightly")
    if project := config.getoption("--project"):
        items[:] = [item for item in items if project in projects_of(item)]


def trainer_of(item):
    return item.callspec.params.get("trainer") if hasattr(item, "callspec") else None


def able_trainers(item):
    """The packages that declare what a test needs. mdt-latent, which has most, is first."""
    needs = " ".join(words for at, words in SELECTION["needs"].items() if is_listed(item, [at]))
    able = [trainer for trainer in TRAINERS if trainer.declared >= set(needs.split())]
    return sorted(able, key=lambda trainer: trainer.name != "mdt-latent")


def projects_of(item):
    trainer, named = trainer_of(item), item.get_closest_marker("projects")
    return [trainer.name] if trainer else [*(named.args if named else ()), "gencore"]


@pytest.fixture(scope="session", params=EACH)
def trainer(request):
    return request.param


@pytest.fixture(scope="session")
def finished(trainer, tmp_path_factory):
    """A run that was never stopped, and that drew pictures on its way. Copy it to change it."""
    run_dir = tmp_path_factory.mktemp("finished") / "a run $(x)"
    run(trainer.training(run_dir, "--sample-every", STEPS // 2, "--save-every", STEPS - 2))
    return run_dir


@pytest.fixture
def clock(monkeypatch):
    """For a time budget: each optimizer update takes a second, and nothing else takes any."""
    clock, step = SimpleNamespace(now=time.time()), Updater.step

    def slow_step(updater, **hyperparameters):
        clock.now += 1
        return step(updater, **hyperparameters)

    monkeypatch.setattr(Updater, "step", slow_step)
    real = SimpleNamespace(perf_counter=time.perf_counter)
    monkeypatch.setattr("gencore.processes.speed.time", real)  # it waits for time to pass
    for name in ("time", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: clock.now)
    return clock


@pytest.fixture
def call(monkeypatch, capsys):
    """Runs an installed command in this process, which spares its imports. Gives its output."""

    def call(command, status=0):
        script, *arguments = map(str, command)
        (entry,) = entry_points(group="console_scripts", name=script.rpartition("/")[2])
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        capsys.readouterr()
        try:
            entry.load()()
            code = 0
        except SystemExit as exit:
            code = exit.code or 0
        output = capsys.readouterr()
        assert code == status, output.err
        return output

    return call
