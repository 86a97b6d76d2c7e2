"""`changed.py BASE` prints, as JSON, the projects whose tests the commits since BASE can affect."""

import json
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath


def affected(files: Iterable[str], packages: Sequence[str]) -> list[str]:
    """A package's files affect that package. Anything else affects all, but for pictures."""
    found = set()
    for parts in (PurePosixPath(file).parts for file in files):
        if parts[0] == "packages" and len(parts) > 2:
            found.add(parts[1])
        elif parts[:2] != ("docs", "images"):  # the tests run the commands in the pages
            return ["gencore", *packages]
    return [name for name in packages if name in found]


def main(base: str) -> None:
    packages = sorted(path.parent.name for path in Path().glob("packages/*/pyproject.toml"))
    command = ["git", "diff", "--name-only", "--no-renames", "-z", f"{base}...HEAD", "--"]
    diff = subprocess.run(command, capture_output=True, text=True)
    # Without a base, as after a first or a forced push, anything may have changed.
    files = diff.stdout.split("\0")[:-1] if base and diff.returncode == 0 else ["anything"]
    print(json.dumps(affected(files, packages)))


if __name__ == "__main__":
    main(sys.argv[1])
