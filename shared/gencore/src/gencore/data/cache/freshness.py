"""Whether the files behind a cache still hold the same bytes. A fingerprint only sees sizes."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from gencore.console import say, size_text
from gencore.data.formats.file_lists import cache_folder, digest, file_digest, stamp
from gencore.data.source import Source
from gencore.files import write_text

MAX_HASHED_BYTES = 64 << 30  # Of more, only each file's size, start and end are hashed.
_FEWEST_REMEMBERED_BYTES = 16 << 20


def content_digest(source: Source, indices: Iterable[int] | None = None) -> str | None:
    """A hash of the local files of `source`, or of its samples at `indices`; None if it has none.

    It is the same for a copy. The files are read again only when their sizes or times change.
    """
    paths = list(source.files(indices))
    if not paths:
        return source.first_digest
    stamps = [stamp(path) for path in paths]
    memo, state = cache_folder() / "digests" / digest(map(str, paths)), digest(stamps)
    with suppress(OSError, ValueError):
        known_state, known = memo.read_text().split()
        if known_state == state:
            return known
    size = sum(size for size, *_ in stamps)
    if size > 1 << 30:
        say(f"Reading {size_text(size)} of {source.name}, to tell whether it changes.")

    def read(path: Path) -> str:
        try:
            if size > MAX_HASHED_BYTES:
                return file_digest(path)
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError:  # The sample is skipped by name.
            return ""

    batches = (paths[start : start + 256] for start in range(0, len(paths), 256))
    with ThreadPoolExecutor(8) as pool:
        content = digest(pool.map(lambda batch: digest(map(read, batch)), batches))
    if size >= _FEWEST_REMEMBERED_BYTES:
        with suppress(OSError):
            write_text(memo, f"{state} {content}")
    return content
