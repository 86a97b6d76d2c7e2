"""Packages stand alone, and gencore knows none of them."""

import ast
import fnmatch
import importlib
import re
import sys
import tomllib
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

import pytest
from trainers import ROOT, TRAINERS

from gencore_pytest import SELECTION

GENCORE = ROOT / "shared" / "gencore" / "src" / "gencore"
SOURCES = [GENCORE, *(trainer.folder / "src" / trainer.module for trainer in TRAINERS)]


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


def import_graph(source):
    """Each module of a project, with those of the project that it imports, also in functions."""
    names = {}
    for path in source.rglob("*.py"):
        parts = path.relative_to(source.parent).with_suffix("").parts
        names[path] = ".".join(parts).removesuffix(".__init__")
    modules = {name: path for path, name in names.items()}

    def home(module, name):
        """A lazy package imports only the module that its stub gives for a name."""
        if f"{module}.{name}" in modules:
            return f"{module}.{name}"
        stub = modules[module].with_suffix(".pyi")
        for node in ast.parse(stub.read_text()).body if stub.exists() else ():
            if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
                inner = ".".join(filter(None, [module] * node.level + [node.module]))
                return home(inner, name)
        return module

    graph = {name: set() for name in modules}
    for path, module, name in imports(source):
        if module in modules:
            graph[names[path]] |= {home(module, name)} - {names[path]}
    return graph


def find_cycle(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


def test_a_cycle_is_found_through_a_function_and_a_lazy_package(tmp_path):
    (source := tmp_path / "p").mkdir()
    (source / "__init__.py").touch()
    (source / "__init__.pyi").write_text("from .b import g as g")
    (source / "a.py").write_text("def f():\n    from p import g")
    (source / "b.py").touch()
    assert find_cycle(import_graph(source)) is None
    (source / "b.py").write_text("import p.a")
    assert "p.a imports p.b" in find_cycle(import_graph(source))


def test_gencores_folders_import_one_way():
    def part_of(module):
        """Each migration stands alone, beside the format that it serves."""
        return ".".join(module.split(".")[: 3 if ".migrations." in module else 2])

    parts = defaultdict(set)
    for module, imported in import_graph(GENCORE).items():
        own, *others = map(part_of, (module, *imported))
        parts[own] |= set(others) - {own}
    assert "gencore.data" in parts["gencore.runs"]
    assert find_cycle(parts) is None


def test_a_package_imports_no_other(trainer):
    imported = imported_packages(trainer.folder)
    assert "gencore" in imported
    assert not imported & {other.module for other in TRAINERS if other is not trainer}


def test_gencore_imports_no_package():
    imported = imported_packages(ROOT / "shared" / "gencore")
    assert "torch" in imported
    assert not imported & {trainer.module for trainer in TRAINERS}


def test_the_commands_and_presets_are_declared(trainer):
    assert trainer.verbs - {"prepare", "eval"} == {"train", trainer.sampler, "export"}
    assert trainer.presets == list(importlib.import_module(trainer.module).Config.PRESETS)
    assert {"demo", "small"} <= set(trainer.presets)


def test_the_research_trainers_declare_all_that_they_have():
    """What a package stops declaring is no longer tested, so that must not happen by accident."""
    everyone = "eval original original-format download stored demo_score init-from time-budget"
    everyone += " validation post-hoc-ema readme-commands"
    more = {
        "mdt-latent": "modern prepare generate edit",
        "paella": "modern prepare generate edit picture_input",
        "prior": "prepare generate picture_input",
        "seqaware-ddpm": "modern generate edit",
        "vqvae-hpu": "modern prepare picture_input",
    }
    declared = {trainer.name: trainer.declared for trainer in TRAINERS}
    for name, words in more.items():
        assert set(f"{everyone} {words}".split()) - declared[name] == set(), name


def test_the_selection_names_only_tests_that_exist():
    folders = [ROOT / "tests", *ROOT.glob("packages/*/tests"), ROOT / "shared/gencore/tests"]
    tests = [
        f"{path}::{name}"
        for folder in folders
        for path in folder.rglob("test_*.py")
        for name in re.findall(r"^def (test_\w+)", path.read_text(), re.MULTILINE)
    ]
    entries = [re.sub(r"(::[^/]*)/.*", r"\1", e) for part in SELECTION.values() for e in part]
    assert [entry for entry in entries if not fnmatch.filter(tests, f"*/{entry}")] == []
    needed = set(" ".join(SELECTION["needs"].values()).split())
    assert needed - set().union(*(trainer.declared for trainer in TRAINERS)) == set()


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


@pytest.mark.projects(*(trainer.name for trainer in TRAINERS))
@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.name)
def test_no_import_cycle(source):
    assert find_cycle(import_graph(source)) is None


def comparisons_of_presets(text):
    """The lines that compare something called a preset with the name of one."""
    names = {name for trainer in TRAINERS for name in trainer.presets}
    for node in ast.walk(ast.parse(text)):
        parts = [node] if isinstance(node, ast.Compare) else []
        if isinstance(node, ast.Match):
            parts = [node.subject, *(case.pattern for case in node.cases)]
        constants = {n.value for part in parts for n in ast.walk(part) if type(n) is ast.Constant}
        if constants & names and any("preset" in ast.unparse(part) for part in parts):
            yield node.lineno


def test_each_way_to_compare_a_presets_name_is_found():
    text = """c.preset == "demo"
preset in ("small", "modern")
c["preset"] != "original"
match c.preset:
    case "demo": ...
c.encoder == "demo" or c.preset in PRESETS
"""
    assert sorted(comparisons_of_presets(text)) == [1, 2, 3, 4]


@pytest.mark.projects(*(trainer.name for trainer in TRAINERS))
@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.name)
def test_no_code_compares_a_presets_name(source):
    """A migration may, since the name had a meaning in the records that it reads."""
    paths = (p for p in source.rglob("*.py") if "migrations" not in str(p.relative_to(source)))
    assert [f"{p}:{n}" for p in paths for n in comparisons_of_presets(p.read_text())] == []
