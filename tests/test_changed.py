"""The workflow tests only what a change can affect."""

import json
import sys

import pytest
from trainers import ROOT, run

ALL = ["gencore", "a", "b"]


@pytest.mark.parametrize(
    ("files", "base", "expected"),
    [
        (["packages/b/src/my é.py"], "HEAD~", ["b"]),
        (["packages/b/README.md", "packages/a/x", "docs/images/a.png"], "HEAD~", ["a", "b"]),
        (["docs/images/a.png", "packages/removed/x"], "HEAD~", []),
        (["packages/a/x", "shared/gencore/x"], "HEAD~", ALL),
        (["noxfile.py"], "HEAD~", ALL),
        (["packages/a/x"], "0" * 40, ALL),
        (["packages/a/x"], "", ALL),
    ],
)
def test_the_matrix_follows_the_changed_files(files, base, expected, tmp_path):
    git = ["git", "-C", tmp_path, "-c", "user.name=t", "-c", "user.email=t@example.com"]
    run([*git, "init"])
    for commit in (["packages/a/pyproject.toml", "packages/b/pyproject.toml"], files):
        for name in commit:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(name)
        run([*git, "add", "."])
        run([*git, "commit", "--no-gpg-sign", "-m", "change"])
    printed = run([sys.executable, ROOT / ".ci" / "changed.py", base], cwd=tmp_path).stdout
    assert json.loads(printed) == expected
