"""The file that says what a prepared folder holds, what made it, and whether it is finished."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gencore.console import say, size_text
from gencore.data.formats.file_lists import cache_folder, digest, file_digest, stamp
from gencore.data.inventory import Inventory
from gencore.data.look import look_of
from gencore.data.source import Source
from gencore.errors import UserError
from gencore.files import write_text
from gencore.migrations import records
from gencore.secrets import WITHHELD

Manifest = dict[str, Any]

CACHE_MANIFEST = "cache.json"
PREPARED = "prepared-v1"
"""In `cache_folder()`, the folder of the caches that runs share."""
SAMPLE_LIST = ".sample-list.npz"
_FORMAT = "gencore-prepared"
_VERSION = 1
MAX_HASHED_BYTES = 64 << 30  # Of more, only each file's size, start and end are hashed.
_FEWEST_REMEMBERED_BYTES = 16 << 20


def is_cache(path: str | Path) -> bool:
    """Whether `path` is a cache's folder, finished or not."""
    return os.path.isfile(os.path.join(path, CACHE_MANIFEST))


def is_finished_cache(path: Path) -> bool:
    return is_cache(path) and load_manifest(path / CACHE_MANIFEST)["finished"]


def new_manifest(source: Source, recipe: dict[str, Any], seed: int, copies: int) -> Manifest:
    name, inventory = source.name, source.inventory or Inventory()
    path = Path(name).expanduser()
    is_address = name.startswith(WITHHELD) or ":" in name.partition("/")[0]
    if not is_address and (os.path.exists(path) or re.search(r"[*?[{]", name)):
        name = str(path.absolute())
    manifest = {
        "format": _FORMAT,
        "version": _VERSION,
        "finished": False,
        "recipe": recipe,
        "seed": seed,
        "copies": copies,
        "source": {
            "name": name,
            "kind": source.kind,
            "split": source.split,
            "fingerprint": source.fingerprint,
            "classes": list(source.classes),
            "plain_images": look_of(source).rendering.plain_images,
            "content": content_digest(source),
            "inventory": asdict(inventory) | {"watched": {}},
        },
    }
    return as_stored(manifest)


def as_stored(value: Any) -> Any:
    """A value as it comes back from the file: tuples as lists, paths as strings."""
    return json.loads(json.dumps(value, default=str))


def save_manifest(path: Path, manifest: Manifest) -> None:
    write_text(path, json.dumps(manifest, indent=1) + "\n")


def load_manifest(path: Path) -> Manifest:
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] != _FORMAT:
            raise ValueError("it has another format")
        if manifest["version"] > _VERSION:
            raise UserError(
                f"{path.parent} has format version {manifest['version']}, and this program reads "
                f"up to {_VERSION}. Upgrade it, or prepare the data again in another folder."
            )
        needed = {"finished", "recipe", "seed", "copies", "source"}
        needed |= {"parts", "counts", "skipped"} if manifest.get("finished") else set()
        if missing := needed - set(manifest):
            raise ValueError(f"it lacks {', '.join(sorted(missing))}")
        return records.upgraded(manifest)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is damaged or was not written by a -prepare command ({error}). "
            "Prepare the data again in an empty folder."
        ) from error


def identity(manifest: Manifest) -> dict[str, Any]:
    """What decides the content. The source's name does not, since data may be moved."""
    source = manifest["source"]
    return {
        "recipe": manifest["recipe"],
        "data": {"fingerprint": source["fingerprint"], "split": source["split"]},
        "seed": manifest["seed"],
        "copies": manifest["copies"],
    }


def has_other_data(stored: Manifest, wanted: Manifest) -> bool:
    before, now = stored["source"], wanted["source"]
    is_edited = before["content"] and now["content"] and before["content"] != now["content"]
    return before["fingerprint"] != now["fingerprint"] or bool(is_edited)


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any], at: str = "") -> list[str]:
    """One phrase for each key, at any depth, whose values differ."""
    found = []
    for key in sorted(stored.keys() | wanted.keys()):
        old, new = stored.get(key), wanted.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            found += differences(old, new, f"{at}{key}.")
        elif old != new:
            was, now = (json.dumps(d[key]) if key in d else "absent" for d in (stored, wanted))
            found.append(f"{at}{key} is {was} there and {now} here")
    return found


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
