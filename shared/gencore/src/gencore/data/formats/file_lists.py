"""Lists of files: finding them in a fixed order, holding them compactly, and fingerprinting."""

import hashlib
import os
import posixpath
import time
import unicodedata
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from gencore.run_folder import FOLDERS, PLAN_NAME, WRITTEN, is_run

IMAGE_SUFFIXES = (
    *("jpg", "jpeg", "png", "webp", "avif", "bmp", "gif", "tif", "tiff", "jfif", "ppm", "pgm"),
    *("heic", "heif"),
)
_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "@eadir", "__pycache__"}
_SYSTEM_NAMES |= {"lost+found", "system volume information"}
_RUN_FILES = frozenset({*FOLDERS, *WRITTEN, PLAN_NAME, "tensorboard", "wandb", "best.safetensors"})

Stamp = tuple[int, int, int]
"""A file's size, and the times of the last change to its content and to its entry."""


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def extension(name: str) -> str:
    return name.rpartition(".")[2].lower()


def folder_of(name: str) -> str:
    return name.rpartition("/")[0]


def file_of(name: str) -> str:
    return name.rpartition("/")[2]


def is_image(name: str) -> bool:
    return "." in name and extension(name) in IMAGE_SUFFIXES


def entries(folder: Path | str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as found:
        return sorted((e for e in found if not is_hidden(e.name)), key=lambda entry: entry.name)


def comparable(path: str) -> str:
    """A relative path in one spelling, whether it was written on Windows, a Mac or Linux."""
    return unicodedata.normalize("NFC", posixpath.normpath(path.replace("\\", "/")))


def run_files(folder: Path | str) -> frozenset[str]:
    """The names that a trainer writes in `folder`, if that is a run's folder; else none."""
    # A run encodes its data before it writes its settings.
    is_encoding = os.path.exists(f"{folder}/.lock") and os.path.exists(f"{folder}/cache/cache.json")
    return _RUN_FILES if is_encoding or is_run(Path(folder)) else frozenset()


def walk(
    root: Path,
    left_out: Callable[[str], Collection[str]] = run_files,
    prefix: str = "",
    above: frozenset[str] = frozenset(),
) -> Iterator[str]:
    """The visible files under `root` and `prefix`. Links are followed.

    `left_out` names what to pass over in the first folder. If it names anything in a deeper one,
    all of that one is passed over.
    """
    folder = os.path.join(root, prefix)
    if (real := os.path.realpath(folder)) in above or ((own := left_out(folder)) and above):
        return
    for entry in (entry for entry in entries(folder) if entry.name not in own):
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            yield from walk(root, left_out, f"{prefix}{entry.name}/", above | {real})
        elif entry.is_symlink() or entry.is_file():  # A broken link is named when it is read.
            yield prefix + entry.name


def holds_files(folder: os.DirEntry[str]) -> bool:
    """Not so for a run's folder, which is empty when it first opens the data around it."""
    with os.scandir(folder) as found:
        visible = (entry for entry in found if not is_hidden(entry.name))
        return not run_files(folder.path) and any(
            not entry.is_dir(follow_symlinks=False) or holds_files(entry) for entry in visible
        )


def stamp(path: Path | str) -> Stamp:
    """Changes with any write, even one that keeps the size and puts the old time back."""
    try:
        status = os.stat(path)
        # A second write within the same tick of the file system's clock would leave no trace.
        tick = 0.01 if status.st_ctime_ns % 10**9 else 2
        if 0 <= (age := time.time() - status.st_ctime) < tick:
            time.sleep(tick - age)
            status = os.stat(path)
    except (OSError, ValueError):
        return 0, 0, 0
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class PackedStrings:
    """Many strings in two buffers, which forked workers share instead of copying."""

    def __init__(self, strings: Iterable[str] = ()) -> None:
        self.text: Any = bytearray()
        self.ends: Any = array("q", [0])
        for string in strings:
            self.append(string)

    def append(self, string: str) -> None:
        self.text += string.encode("utf-8", "surrogatepass")
        self.ends.append(len(self.text))

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, index: int) -> str:
        return str(self.text[self.ends[index] : self.ends[index + 1]], "utf-8", "surrogatepass")

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))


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
