import os
import sys
from importlib.metadata import entry_points

import pytest
from trainers import ENV, STEPS, TRAINERS, run

os.environ.update(ENV)  # for the commands that run in this process

# A package's tests stay in one process, so that they share its finished runs.
EACH = [pytest.param(t, id=t.name, marks=pytest.mark.xdist_group(t.name)) for t in TRAINERS]


def pytest_addoption(parser):
    parser.addoption("--project", help="only this package's tests; gencore: those of no package")


def pytest_collection_modifyitems(config, items):
    if project := config.getoption("--project"):
        items[:] = [item for item in items if project in projects_of(item)]


def projects_of(item):
    trainer = getattr(item, "callspec", None) and item.callspec.params.get("trainer")
    named = item.get_closest_marker("projects")
    return [trainer.name] if trainer else [*(named.args if named else ()), "gencore"]


@pytest.fixture(scope="session", params=EACH)
def trainer(request):
    return request.param


@pytest.fixture(scope="session")
def finished(trainer, tmp_path_factory):
    """A run that was never stopped, and that drew pictures on its way. Copy it to change it."""
    run_dir = tmp_path_factory.mktemp("finished") / "a run $(x)"
    run(trainer.training(run_dir, "--sample-every", STEPS // 2))
    return run_dir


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
