"""Cached reference statistics of earlier versions."""

from collections.abc import Iterable
from pathlib import Path


def content_of_statistics(path: Path, images: Iterable[Path], current: str) -> str | None:
    """The first release kept no hash of the images. If none is newer, it is the `current` one."""
    written = path.stat().st_mtime_ns
    changes = (max(stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, images))
    return current if all(change <= written for change in changes) else None
