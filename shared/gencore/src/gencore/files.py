"""Reading text as people save it, and writing files that are either whole or absent."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

__all__ = ["decode_text", "replacing", "write_text"]

logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # It warns of each empty file.


def decode_text(raw: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32 with a byte-order mark, or Windows-1252; guess other bytes."""
    from bs4.dammit import UnicodeDammit

    return UnicodeDammit(raw, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def is_unicode(text: str) -> bool:
    """False for half of a surrogate pair, which JSON allows and tokenizers refuse."""
    return not re.search("[\ud800-\udfff]", text)


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield aside
        sync(aside)
        aside.replace(path)
        sync(path.parent)
    finally:
        aside.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as aside:
        aside.write_text(text, encoding="utf-8", errors="backslashreplace")
