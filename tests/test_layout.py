"""Packages stand alone and look alike, and gencore knows none of them."""

import ast
import importlib
import sys
import tomllib

from trainers import ROOT, TRAINERS

GENCORE = ROOT / "shared" / "gencore" / "src" / "gencore"
# Each part may import those in earlier rows, and itself.
GENCORE_ORDER = [
    "errors console installed lazy secrets run_folder",
    "files locks ranks migrations",
    "command hub picture_files embedding_files",
    "settings pictures overwriting",
    "processes layers sampling",
    "training data benchmarking testing",
    "demo editing first_listing",  # the one migration that needs the readers
    "encoders",
    "evaluation",
    "runs",
    "commands",
    "tools",
]


def imports(folder):
    """(file, module, name) for each import below `folder`; `import x` has None as its name."""
    for path in sorted(folder.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name, None) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import, which these tests would miss"
                yield from ((path, node.module, alias.name) for alias in node.names)


def imported_packages(folder):
    return {module.partition(".")[0] for _, module, _ in imports(folder)}


def source_of(trainer):
    return trainer.folder / "src" / trainer.module


def test_every_package_has_the_same_layout(trainer):
    source = source_of(trainer)
    files = {path.name for path in source.iterdir() if path.is_file()}
    assert {"train.py", "config.py", "presets.py", "cli.py", "build.py", "pipeline.py"} <= files
    folders = {path.parent.name for path in source.glob("*/__init__.py")}
    assert folders == {"method", "data", "scores", "original"}
    tested = {path.parent.name for path in trainer.folder.glob("tests/*/test_*.py")}
    assert "method" in tested


def test_the_method_is_plain_torch(trainer):
    allowed = {*sys.stdlib_module_names, "torch", "numpy"} - {"os", "pathlib"}
    beyond = [
        (path.name, module, name)
        for path, module, name in imports(source_of(trainer) / "method")
        if module.partition(".")[0] not in allowed
        and not f"{module}.".startswith(f"{trainer.module}.method.")
        and (module, name) != ("gencore", "UserError")
    ]
    assert beyond == []


def test_a_package_imports_only_what_gencore_publishes(trainer):
    private = [
        (path.name, module, name)
        for path, module, name in imports(source_of(trainer))
        if module.partition(".")[0] == "gencore"
        and name not in getattr(importlib.import_module(module), "__all__", ())
    ]
    assert private == []


def test_gencores_parts_import_one_way():
    rows = {part: row for row, parts in enumerate(GENCORE_ORDER) for part in parts.split()}
    backward = []
    for path, module, name in imports(GENCORE):
        own = path.relative_to(GENCORE).parts[0].removesuffix(".py")
        own = "first_listing" if path.stem == "first_listing" else own
        package, _, inner = module.partition(".")
        used = inner.partition(".")[0] or (name if name in rows else "errors")
        used = "first_listing" if "first_listing" in (name, inner.rpartition(".")[2]) else used
        # Messages and errors are below everything, and a row's parts are apart from each other.
        is_allowed = used in (own, "errors", "console") or own == "__init__"
        if package == "gencore" and not is_allowed and rows[used] >= rows[own]:
            backward.append((str(path.relative_to(GENCORE)), module))
    assert backward == []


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


def test_the_wheels_for_a_first_gpu_cover_gencore():
    project = tomllib.loads((ROOT / "shared/gencore/pyproject.toml").read_text())["project"]
    listed = (ROOT / "benchmarks/first_gpu_wheels.txt").read_text().splitlines()
    missing = {line.partition(">")[0] for line in project["dependencies"] if line not in listed}
    assert missing == {"torch", "numpy", "pillow"}  # torchvision brings these
