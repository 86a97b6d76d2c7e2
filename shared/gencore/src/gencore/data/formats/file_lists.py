"""Lists of files: finding them in a fixed order, holding them compactly, and fingerprinting."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from gencore.data.images import IMAGE_SUFFIXES

_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "@eadir", "__pycache__"}
_SYSTEM_NAMES |= {"lost+found", "system volume information"}


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def extension(name: str) -> str:
    return name.rpartition(".")[2].lower()


def is_image(name: str) -> bool:
    return "." in name and extension(name) in IMAGE_SUFFIXES


def entries(folder: Path | str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as found:
        return sorted((e for e in found if not is_hidden(e.name)), key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in entries(folder) if entry.is_dir()]


def walk(root: Path) -> dict[str, int]:
    """The size of each visible file under `root`, by relative path. Links are followed."""

    def visit(folder: str, prefix: str, above: frozenset[str]) -> Iterator[tuple[str, int]]:
        real = os.path.realpath(folder)
        if real in above:
            return
        for entry in entries(folder):
            if entry.is_symlink() and not os.path.exists(entry.path):
                yield prefix + entry.name, 0  # Reported when it is read.
            elif entry.is_dir():
                yield from visit(entry.path, f"{prefix}{entry.name}/", above | {real})
            elif entry.is_file():
                yield prefix + entry.name, entry.stat().st_size

    return dict(visit(str(root), "", frozenset()))


class PackedStrings:
    """Many strings in two buffers, which forked workers share instead of copying."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._text = bytearray()

        def ends() -> Iterator[int]:
            yield 0
            for string in strings:
                self._text += string.encode("utf-8", "surrogatepass")
                yield len(self._text)

        self._ends = np.fromiter(ends(), np.int64)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> str:
        start, end = self._ends[index], self._ends[index + 1]
        return self._text[start:end].decode("utf-8", "surrogatepass")


def digest(parts: Iterable[object]) -> str:
    """A short hash of strings, bytes, numbers and tuples of them."""
    total = hashlib.sha256()
    for part in parts:
        total.update(part if isinstance(part, bytes) else ascii(part).encode())
        total.update(b"\0")
    return total.hexdigest()[:16]


def file_digest(path: Path) -> str:
    """A hash of a file's size, start and end: cheap however large the file is."""
    size, span = path.stat().st_size, 1 << 16
    with path.open("rb") as file:
        start = file.read(span)
        file.seek(max(0, size - span))
        return digest([size, start, file.read(span)])


def list_names(names: Iterable[str], limit: int = 12) -> str:
    """Names for a message."""
    ordered = sorted(names)
    more = f" and {len(ordered) - limit:,} more" if len(ordered) > limit else ""
    return ", ".join(ordered[:limit]) + more or "nothing"


def cache_folder() -> Path:
    """Where downloads and copies that can be made again are kept."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "gencore"
    return Path(os.environ.get("GENCORE_CACHE") or default).expanduser()
