"""The pytest plugin of all projects: which tests wait for the night, and fast ranks."""

import logging
import os
import tempfile
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

import gencore_forks

ROOT = Path(__file__).resolve().parents[2]
SELECTION = tomllib.loads((ROOT / "tests" / "selection.toml").read_text())
# Set before any conftest.py copies the environment, so that tests leave the user's cache alone.
_CACHE = tempfile.TemporaryDirectory(prefix="gencore-tests-")
os.environ["GENCORE_CACHE"] = _CACHE.name


def is_listed(item, entries):
    """An entry is the end of a file's path, then `::` and a test's name. Both may hold `*`."""
    names = (item.originalname, item.name.replace("[", "/").removesuffix("]"))
    return any(fnmatchcase(f"{item.path}::{n}", f"*/{entry}") for n in names for entry in entries)


def pytest_itemcollected(item):
    if is_listed(item, SELECTION["nightly"]):
        item.add_marker("nightly")


@pytest.fixture(autouse=True, scope="session")
def forked_ranks():
    with pytest.MonkeyPatch.context() as patch:
        if gencore_forks.ARE_WANTED:
            patch.setattr("gencore.processes.launch.subprocess", gencore_forks.FOR_RANKS)
        yield


# pytest would format two lines for each tensor of each checkpoint.
logging.getLogger("c10d-NullHandler-dcp_logger").disabled = True
