"""Packages stand alone, and gencore knows none of them."""

import ast
import importlib

from trainers import ROOT, TRAINERS


def imported_packages(folder):
    names = set()
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.add(node.module.partition(".")[0])
    return names


def test_a_package_imports_no_other(trainer):
    imported = imported_packages(trainer.folder)
    assert "gencore" in imported
    assert not imported & {other.module for other in TRAINERS if other is not trainer}


def test_gencore_imports_no_package():
    imported = imported_packages(ROOT / "shared" / "gencore")
    assert "torch" in imported
    assert not imported & {trainer.module for trainer in TRAINERS}


def test_the_commands_are_declared(trainer):
    verbs = {name.removeprefix(f"{trainer.name}-") for name in trainer.scripts}
    assert verbs - {"prepare"} == {"train", trainer.sampler, "eval", "export"}


def test_the_public_names_exist(trainer):
    importlib.import_module(f"{trainer.module}.train")  # must not hide the function
    package = importlib.import_module(trainer.module)
    assert {"Config", "load", "train"} <= set(package.__all__)
    assert all(callable(getattr(package, name)) for name in package.__all__)


def test_every_package_finds_gencore_in_the_same_way():
    hooks = {(trainer.folder / "hatch_build.py").read_text() for trainer in TRAINERS}
    assert len(hooks) == 1
