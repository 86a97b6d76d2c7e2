"""Encode a dataset once, then train on its memory-mapped rows."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gencore.data.cache import manifest as manifests
from gencore.data.cache.columns import JsonColumn, JsonWriter, NpyColumn, NpyWriter
from gencore.data.cache.manifest import CACHE_MANIFEST
from gencore.data.cache.writer import Layout, write_parts
from gencore.data.inventory import Inventory
from gencore.data.loader.collate import Batch
from gencore.data.look import Look
from gencore.data.rendering import Rendering
from gencore.data.source import IndexedSource, Sample, Source, Transform
from gencore.errors import UserError
from gencore.processes.world import World

Encode = Callable[[Batch], Mapping[str, Any]]
"""Gives one row per sample in each column: tensors, arrays, or lists of JSON values."""


def write_cache(
    out: Path, source: Source, transform: Transform, encode: Encode, world: World, **options: Any
) -> "Cache":
    """`write_parts`, with its `options`, for a cache of what `encode` gives.

    `encode` runs without gradients, on batches that are on the rank's device.
    """
    layout = Layout(CACHE_MANIFEST, "part-{:06d}", partial(_open_part, encode))
    write_parts(Path(out), source, transform, layout, world, **options)
    return Cache(out)


def _as_rows(rows: Any) -> Any:
    if not torch.is_tensor(rows):
        return rows
    # NumPy has no bfloat16; float32 holds each of its values exactly.
    return (rows.float() if rows.dtype == torch.bfloat16 else rows).numpy(force=True)


@contextmanager
def _open_part(encode: Encode, folder: Path) -> Iterator[Callable[[Batch], None]]:
    folder.mkdir()
    writers: dict[str, Any] = {}

    def add(batch: Batch) -> None:
        keys = batch["key"]
        columns = {name: _as_rows(rows) for name, rows in encode(batch).items()} | {"key": keys}
        if writers and writers.keys() != columns.keys():
            raise ValueError(f"encode gave the columns {list(writers)}, then {list(columns)}")
        for name, rows in columns.items():
            if len(rows) != len(keys) or not name.isidentifier():
                raise ValueError(f"column {name!r} needs a plain name and {len(keys)} rows")
            if name not in writers and isinstance(rows, np.ndarray):
                writers[name] = NpyWriter(folder / f"{name}.npy", stack)
            elif name not in writers:
                writers[name] = JsonWriter(folder / f"{name}.jsonl", stack)
            writers[name].append(rows)

    with ExitStack() as stack:
        yield add


class Cache(IndexedSource):
    """A finished cache. A sample's `members` are its row of each column."""

    kind = "cache"

    def __init__(self, path: str | Path) -> None:
        self.name, self._folder = str(path), Path(path).absolute()
        if not manifests.is_cache(path):
            raise UserError(f"{path} has no {CACHE_MANIFEST}. Make one with a -prepare command.")
        manifest = manifests.load_manifest(self._folder / CACHE_MANIFEST)
        if not manifest["finished"]:
            raise UserError(f"The cache {path} is unfinished. Run its -prepare command again.")
        self.recipe: dict[str, Any] = manifest["recipe"]
        rendering = Rendering.of(self.recipe.get("rendering", {}))
        self.look = Look(self.recipe.get("image_channels", 3), rendering)
        self.origin: str = manifest["source"]["name"]
        self.split: str | None = manifest["source"]["split"]
        self.classes = manifest["source"]["classes"]
        self.lost_counts, self.lost_samples = manifest["counts"], manifest["skipped"]
        parts = manifest["parts"]
        self._check_sizes(parts)
        content = json.dumps([manifests.identity(manifest), parts], sort_keys=True)
        self.inventory = Inventory(**manifest["source"]["inventory"])
        self.fingerprint = hashlib.sha256(content.encode()).hexdigest()
        self.parts = [part["name"] for part in parts]
        self._length = sum(part["rows"] for part in parts)
        files = map(Path, parts[0]["bytes"])
        self._files = {file.stem: file for file in files if len(file.suffixes) == 1}
        self.columns = tuple(self._files)
        is_captioned = "captions" in self.columns
        self.inventory.captions_from = self.inventory.captions_from or "the cache" * is_captioned
        self._opened: dict[str, NpyColumn | JsonColumn] = {}

    def _check_sizes(self, parts: list[dict[str, Any]]) -> None:
        for part in parts:
            for name, size in part["bytes"].items():
                file = self._folder / part["name"] / name
                if not file.is_file() or file.stat().st_size != size:
                    raise UserError(
                        f"The cache {self.name} is damaged: {part['name']}/{name} is missing or "
                        "truncated. Copy the cache again, or delete it and prepare it anew."
                    )

    def rows(self, column: str, indices: np.ndarray | Sequence[int] | int) -> Any:
        """A column's rows at `indices`: an array, or a list for a column of JSON values."""
        if column not in self._files:
            raise UserError(
                f"The cache {self.name} has no column {column}, only {', '.join(self.columns)}. "
                "Prepare the data with this package's -prepare command."
            )
        if column not in self._opened:
            file = self._files[column]
            paths = [self._folder / part / file for part in self.parts]
            self._opened[column] = NpyColumn(paths) if file.suffix == ".npy" else JsonColumn(paths)
        return self._opened[column][indices]

    def require(self, **expected: Any) -> None:
        """Refuse a cache whose recipe has other values for these keys."""
        stored = {key: value for key, value in self.recipe.items() if key in expected}
        if changes := manifests.differences(stored, manifests.as_stored(expected)):
            raise UserError(
                f"The cache {self.name} was prepared in another way: {'; '.join(changes)}. "
                "Use its settings, or prepare the data again in another folder."
            )

    def __len__(self) -> int:
        return self._length

    def key(self, index: int) -> str:
        return self.rows("key", int(index))

    def __getitem__(self, index: int) -> Sample:
        row = {column: self.rows(column, int(index)) for column in self.columns}
        captions, label = row.get("captions") or (), row.get("label")
        return Sample(
            key=row["key"],
            captions=(captions,) if isinstance(captions, str) else tuple(captions),
            label=None if label is None else int(label),
            members=row,
        )
