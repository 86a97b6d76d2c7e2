"""Keeping an opened source in the cache folder, so that one process lists the data, once.

An index is an .npz file: the source's arrays, and the rest of it as JSON. It holds while the
files and folders that the reader watched have the same sizes and times.
"""

import fcntl
import json
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from gencore.console import warn
from gencore.data.formats.arrow_tables import Tables
from gencore.data.formats.coco import Coco
from gencore.data.formats.file_lists import PackedStrings, cache_folder, digest, stamp
from gencore.data.formats.file_trees import Archive, Folder
from gencore.data.formats.image_folder import ImageFolder
from gencore.data.formats.splits import SplitChoice
from gencore.data.formats.tar_indexed import TarShards
from gencore.data.inventory import Inventory
from gencore.data.source import IndexedSource, Source
from gencore.files import replacing
from gencore.settings.data_options import DataOptions

FEWEST_SAMPLES = 1000  # Fewer are listed about as fast as an index is read.
_SOURCES = (Coco, ImageFolder, Tables, TarShards)
_CLASSES = {kind.__name__: kind for kind in (*_SOURCES, Archive, Folder, Inventory, PackedStrings)}

S = TypeVar("S", bound=Source)


def indexed(paths: list[str], choice: SplitChoice, build: Callable[[], S]) -> S:
    """What `build` makes of the local `paths`, from the index if that is still true."""
    options = choice.options
    columns = options.image_column, options.caption_column, options.label_column
    key = digest([*paths, choice.held_out, options.split, options.reader, options.table, columns])
    file = cache_folder() / "indexes" / f"{key}.npz"
    if (source := _load(file, options)) is not None:
        return source
    with _taking_turns(file):
        if (source := _load(file, options)) is not None:  # Another rank has just made it.
            return source
        source = build()
        source.inventory = choice.inventory
        watched, choice.inventory.watched = choice.inventory.watched, {}
        if isinstance(source, _SOURCES) and len(source) >= FEWEST_SAMPLES:
            _save(file, source, list(watched), digest(watched.values()))
    return source


@contextmanager
def _taking_turns(file: Path) -> Iterator[None]:
    """Lock the index's own byte of one lock file. Where that fails, each process works alone."""
    with ExitStack() as stack:
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(open(file.with_name(".lock"), "a"))
            fcntl.lockf(lock, fcntl.LOCK_EX, 1, int(file.stem[:7], 16))
        yield


@cache
def _code_version() -> str:
    """An index mirrors the readers' attributes, so any change to their code outdates it."""
    folder = Path(__file__).parent
    return digest(
        path.read_bytes() for path in sorted([*folder.glob("*.py"), *folder.parent.glob("*.py")])
    )


def _save(file: Path, source: IndexedSource, watched: list[str], stamps: str) -> None:
    arrays: dict[str, Any] = {}

    def encode(value: Any) -> dict[str, Any]:
        if isinstance(value, np.ndarray):
            arrays[name := str(len(arrays))] = value
            return {"$": "array", "value": name}
        if isinstance(value, Path):
            return {"$": "path", "value": str(value)}
        if isinstance(value, frozenset):
            return {"$": "set", "value": sorted(value)}
        if isinstance(value, DataOptions):
            return {"$": "options", "value": None}
        return {"$": "object", "value": [type(value).__name__, value.__getstate__()]}

    texts = {
        "header": json.dumps({"version": _code_version(), "watched": watched, "stamps": stamps}),
        "source": json.dumps(source, default=encode),
    }
    arrays |= {name: np.frombuffer(text.encode(), np.uint8) for name, text in texts.items()}
    try:
        with replacing(file) as aside, aside.open("wb") as sink:
            np.savez(sink, **arrays)
    except OSError as error:
        warn(
            f"the data's index cannot be kept in {file.parent} ({error.strerror}), so each start "
            "lists the data again. Set GENCORE_CACHE to a folder that you may write to."
        )


def _load(file: Path, options: DataOptions) -> Any:
    """None if the index is absent, outdated or damaged."""

    def restore(state: list[Any]) -> Any:
        instance = object.__new__(_CLASSES[state[0]])
        vars(instance).update(state[1])
        return instance

    decoders: dict[str, Callable[[Any], Any]] = {
        "array": lambda name: arrays[name],
        "path": Path,
        "set": frozenset,
        "options": lambda _: options,
        "object": restore,
    }

    def decode(item: dict[str, Any]) -> Any:
        return decoders[item["$"]](item["value"]) if item.keys() == {"$", "value"} else item

    try:
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream) as arrays:
            header = json.loads(arrays["header"].tobytes())
            stamps = digest(map(stamp, header["watched"]))
            if (header["version"], header["stamps"]) != (_code_version(), stamps):
                return None
            return json.loads(arrays["source"].tobytes(), object_hook=decode)
    except (OSError, EOFError, KeyError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return None
