"""`nox` runs the checks of a change, and `nox -s nightly` the long rest.

One package alone: `nox -s "tests(prior)"`.
"""

import os
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

import nox

ROOT = Path(__file__).parent
PACKAGES = {
    path.parent.name: path.parent for path in sorted(ROOT.glob("packages/*/pyproject.toml"))
}
PROJECTS = {"gencore": ROOT / "shared/gencore", **PACKAGES}
TORCH_ENVIRONMENT = ROOT / ".nox" / "torch"
# Two test processes with a thread each are faster than one with two.
PYTEST = ["python", "-m", "pytest", "-n", "2", "--dist", "loadgroup", "--durations", "5"]
# The tests start hundreds of processes, which should not each compile the libraries again.
TEST_ENV = {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}
NO_TESTS = 5  # pytest's status when it has selected none
WITHOUT_PIP = ["--without-pip"]  # for environments that uv fills; it saves each of them 4 s

nox.options.sessions = ["ruff", "mypy", "actionlint", "tests", "contract"]
nox.options.default_venv_backend = "venv"


@nox.session(reuse_venv=True)
def ruff(session: nox.Session) -> None:
    """Lint and check the formatting of all code."""
    session.install("ruff~=0.16")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session(reuse_venv=True, venv_params=WITHOUT_PIP)
def mypy(session: nox.Session) -> None:
    """Check the types of all source."""
    install_beside_torch(session, "mypy", "types-PyYAML", "types-tqdm", str(PROJECTS["gencore"]))
    session.run("mypy", *(str(folder / "src") for folder in PROJECTS.values()))
    folders = [*(folder / "src" for folder in PROJECTS.values()), ROOT / "shared/testing"]
    sources = os.pathsep.join(map(str, folders))
    benchmarks = [str(folder / "benchmarks") for folder in (ROOT, *PROJECTS.values())]
    session.run(
        "mypy", *filter(os.path.isdir, benchmarks), ".ci", "examples", env={"MYPYPATH": sources}
    )


@nox.session(venv_backend="none")
def actionlint(session: nox.Session) -> None:
    """Check the GitHub workflows."""
    if not shutil.which("actionlint"):
        session.skip("actionlint is not on the PATH; conda-forge and Homebrew have it")
    session.run("actionlint", *ROOT.glob(".github/workflows/*.yml"))


@nox.session(venv_params=WITHOUT_PIP)
@nox.parametrize("name", list(PROJECTS), ids=list(PROJECTS))
def tests(session: nox.Session, name: str) -> None:
    """One project's tests, with nothing installed but what it declares."""
    if not any(PROJECTS[name].glob("tests/**/test_*.py")):
        session.skip("the contract is its only test")
    install_beside_torch(session, "pytest-xdist", with_test_extras(name))
    folder = str(PROJECTS[name] / "tests")
    session.run(*PYTEST, "-m", "not nightly", folder, *session.posargs, env=TEST_ENV)


@nox.session(venv_params=WITHOUT_PIP)
def contract(session: nox.Session) -> None:
    """What every package must do, through its real commands. One: `-- --project prior`."""
    extras = f"{PROJECTS['gencore']}[datasets,tensorboard,wandb]"
    install_beside_torch(session, "pytest-xdist", extras, *map(with_test_extras, PACKAGES))
    session.run(*PYTEST, "-m", "not nightly", "tests", *session.posargs, env=TEST_ENV)


@nox.session
def nightly(session: nox.Session) -> None:
    """What a plain `nox` leaves out: the whole contract on every package, and the slow tests."""
    share_torch(session)
    tools = ["pytest-xdist", "accelerate", "ipykernel"]
    session.install("--no-compile", *tools, *map(with_test_extras, PACKAGES))  # pip, as users do
    install_beside_torch(session, with_test_extras("gencore"))
    session.notify("bare", posargs=[])
    failed = []
    for name, folder in {"contract": ROOT, **PROJECTS}.items():
        command = [*PYTEST, "-m", "nightly", str(folder / "tests"), *session.posargs]
        try:
            session.run(*command, env=TEST_ENV, success_codes=[0, NO_TESTS])
        except nox.command.CommandFailed:  # the others' results are still worth having
            failed.append(name)
    if failed:
        session.error(f"Failed: {', '.join(failed)}")


@nox.session
def soak(session: nox.Session) -> None:
    """The long form of the fault tests."""
    share_torch(session)
    session.install("--no-compile", "pytest", *map(str, PACKAGES.values()))
    session.run("python", "-m", "pytest", "tests/soak", "-q", "-s", *session.posargs, env=TEST_ENV)


@nox.session
def demo(session: nox.Session) -> None:
    """Train each whole demo, check its oracle, and print its time. One: `-- --project prior`."""
    install_beside_torch(session, "pytest", *map(str, PACKAGES.values()))
    session.run("python", "-m", "pytest", "tests/demos", "-q", "-s", *session.posargs)


@nox.session(reuse_venv=True)
def slurm(session: nox.Session) -> None:
    """Jobs under a real one-node SLURM, as root. Debian: slurmctld, slurmd and slurm-client."""
    install_beside_torch(session, "pytest", str(PACKAGES["prior"]))
    # In a network of its own, so that the daemons and ranks have only loopback to listen on.
    pytest = [Path(session.bin, "python"), "-m", "pytest", "tests/slurm", *session.posargs]
    session.run("unshare", "--net", *pytest, external=True)


@nox.session(reuse_venv=True)
def bench(session: nox.Session) -> None:
    """Time us against the baselines, as in docs/results.md. Some cases: `-- prior/step`."""
    install_beside_torch(session, "diffusers", *map(str, PACKAGES.values()))
    session.run("python", "benchmarks/run.py", *session.posargs, stderr=None)  # apart from the JSON


@nox.session(reuse_venv=True)
def quality(session: nox.Session) -> None:
    """Train for ten minutes each and score the pictures, as in docs/results.md: `-- cifar10`."""
    install_beside_torch(session, "timm", *map(str, PACKAGES.values()))
    session.run("python", "benchmarks/quality.py", *session.posargs, stderr=None)


@nox.session(venv_params=WITHOUT_PIP)
def bare(session: nox.Session) -> None:
    """Every benchmark at a tiny size, from the tree, with none of our packages installed."""
    small = [
        "braceexpand",
        "lazy_loader",
        "psutil",
        "pydantic",
        "pymupdf-fonts",
        "pyyaml",
        "safetensors",
        "tqdm",
        "tyro",
    ]
    install_beside_torch(session, *small)
    flags = ["--scale", "tiny", "--rounds", "1", "--no-compile", *session.posargs]
    session.run("python", "benchmarks/run.py", *flags, env=TEST_ENV, silent=True)


@nox.session(reuse_venv=True)
def build(session: nox.Session) -> None:
    """Wheels and source archives of every project, in dist/."""
    for folder in PROJECTS.values():
        build_project(session, folder, ROOT / "dist")


@nox.session
@nox.parametrize("name", list(PACKAGES), ids=list(PACKAGES))
def install(session: nox.Session, name: str) -> None:
    """Install a package from wheels, then from a git URL of HEAD, and train outside the tree."""
    share_torch(session)
    contract = tomllib.loads((PACKAGES[name] / "tests" / "contract.toml").read_text())
    with tempfile.TemporaryDirectory() as outside, session.chdir(outside):
        for folder in (PROJECTS["gencore"], PACKAGES[name]):
            build_project(session, folder, Path(outside))
        from_git = [f"git+{ROOT.resolve().as_uri()}#subdirectory=packages/{name}"]
        for origin, wanted in (("wheels", list(Path().glob("*.whl"))), ("git", from_git)):
            session.install("--no-compile", *map(str, wanted))
            flags = [*contract["train"].split(), "--max-steps", "3", "--run-dir", origin]
            session.run(f"{name}-train", *flags)
            session.run("gencore", "inspect", f"{origin}/model.safetensors")
            session.run("python", "-m", "pip", "uninstall", "-y", name, "gencore", silent=True)


def with_test_extras(name: str) -> str:
    """gencore's tests cover its optional parts too."""
    declared = tomllib.loads((PROJECTS[name] / "pyproject.toml").read_text())["project"]
    extras = declared.get("optional-dependencies", {}).keys() - {"hpu"}
    wanted = extras if name == "gencore" else extras & {"test"}
    return f"{PROJECTS[name]}[{','.join(sorted(wanted))}]"


def build_project(session: nox.Session, folder: Path, out: Path) -> None:
    """A source archive, and a wheel that is built from it."""
    session.install("build")
    command = ["python", "-m", "build", "--outdir", str(out), str(folder)]
    session.run(*command, env={"GENCORE_RELEASE": "1"}, silent=True)


def install_beside_torch(session: nox.Session, *requirements: str) -> None:
    """With uv, which fills an environment in seconds."""
    share_torch(session)
    # uv does not follow the path to torch, and would install another.
    overrides = Path(session.create_tmp(), "overrides.txt")
    overrides.write_text("torch; python_version < '0'\ntorchvision; python_version < '0'\n")
    rebuild = [f"--reinstall-package={name}" for name in PROJECTS]
    command = [TORCH_ENVIRONMENT / "bin" / "uv", "pip", "install", "--overrides", overrides]
    session.run_install(*command, *rebuild, *requirements, external=True, silent=True)


def install_torch(session: nox.Session) -> Path:
    """The Python of an environment with torch alone, from PyPI or from $TORCH_INDEX."""
    python, done = TORCH_ENVIRONMENT / "bin" / "python", TORCH_ENVIRONMENT / "installed"
    if not done.exists():
        session.run_install(
            sys.executable, "-m", "venv", "--clear", TORCH_ENVIRONMENT, external=True
        )
        index = ["--index-url", os.environ["TORCH_INDEX"]] if os.getenv("TORCH_INDEX") else []
        for wanted in (["torch", "torchvision", *index], ["uv"]):
            # Most of torch's modules are never imported, and compiling them all takes a minute.
            command = [python, "-m", "pip", "install", "--no-compile", *wanted]
            session.run_install(*command, external=True, silent=True)
        session.run_install("touch", done, external=True)  # so that -R skips it with the rest
    return python


def share_torch(session: nox.Session) -> None:
    """torch takes gigabytes, so it is installed once and each environment gets a path to it."""
    install_torch(session)
    (shared,) = TORCH_ENVIRONMENT.glob("lib/python*/site-packages")
    own = Path(session.virtualenv.location) / shared.relative_to(TORCH_ENVIRONMENT)
    (own / "shared-torch.pth").write_text(f"{shared}\n")
