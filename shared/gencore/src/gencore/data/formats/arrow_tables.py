"""Tables of images: parquet files and Hugging Face data sets, read through memory-mapped Arrow."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gencore.console import say
from gencore.data.formats import records
from gencore.data.formats.file_lists import cache_folder, digest, extension, file_digest
from gencore.data.images import decode_image
from gencore.data.source import BadSample, IndexedSource, Sample
from gencore.errors import UserError
from gencore.files import replacing
from gencore.hub import require
from gencore.settings.data_options import DataOptions

MAX_IN_MEMORY_BYTES = 64 << 20


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    """Yields pyarrow, and turns its complaints about `path` into messages."""
    require("pyarrow.parquet", "pyarrow")
    pyarrow = require("pyarrow", "pyarrow")
    try:
        yield pyarrow
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(
            f"{path} cannot be read as a table: {error}. Download it again, or move it away."
        ) from error


def _load(path: Path, columns: list[str] | None = None) -> Any:
    with _reading(path) as arrow:
        if extension(path.name) == "parquet":
            with arrow.parquet.ParquetFile(path) as file:
                return file.read(columns, use_threads=False)
        with arrow.memory_map(str(path)) as file:
            return arrow.ipc.open_stream(file).read_all()


def _as_arrow(path: Path) -> Path:
    """A copy in which one row can be read alone; parquet decodes a whole group of rows for it."""
    name = digest([file_digest(path), path.stat().st_mtime_ns])
    copy = cache_folder() / "tables-v1" / f"{name}.arrow"
    if copy.exists():
        return copy
    try:
        with replacing(copy) as aside, aside.open("wb") as sink:
            batches = _batches(path)
            schema = next(batches)
            with require("pyarrow", "pyarrow").ipc.new_stream(sink, schema) as writer:
                for batch in batches:
                    writer.write_batch(batch)
    except OSError as error:
        raise UserError(
            f"Cannot write a copy of {path} to {copy.parent}: {error.strerror or error}. "
            "Set GENCORE_CACHE to a folder with room for the data."
        ) from error
    return copy


def _batches(path: Path) -> Iterator[Any]:
    """A parquet file's schema, then its rows a few at a time."""
    with _reading(path) as arrow, arrow.parquet.ParquetFile(path, buffer_size=1 << 20) as file:
        yield file.schema_arrow
        yield from file.iter_batches(256, use_threads=False)


def _features(schema: Any) -> dict[str, Any]:
    """Hugging Face's description of the columns, where the file has one."""
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, KeyError, ValueError):
        return {}


def _image_column(schema: Any, options: DataOptions) -> str | None:
    structs = [field.name for field in schema if "bytes: " in str(field.type)]
    binary = [field.name for field in schema if str(field.type).endswith("binary")]
    paths = [field.name for field in schema if str(field.type).endswith("string")]
    named = records.image_column(structs + binary, options)
    if not named and not options.image_column and structs:
        return structs[0]
    return named or records.image_column(paths, options)


class Tables(IndexedSource):
    def __init__(
        self, kind: str, paths: Sequence[Path], related: Sequence[Path], options: DataOptions
    ) -> None:
        """`related` are the files of all splits, which share their classes."""
        self.kind, self._options, self._originals = kind, options, list(paths)
        self._paths = list(paths)
        if kind == "parquet" and sum(p.stat().st_size for p in paths) > MAX_IN_MEMORY_BYTES:
            say(f"Reading the parquet files through copies in {cache_folder()}.")
            self._paths = [_as_arrow(path) for path in paths]
        self._tables: dict[int, Any] = {}
        self._rows = [self._usable_rows(number) for number in range(len(paths))]
        self._ends = np.cumsum([len(rows) for rows in self._rows])
        self.fingerprint = digest(map(file_digest, paths))

        schema = self._table(0).schema
        self._image = _image_column(schema, options)
        self._label = records.label_column(schema.names, options)
        self._numbers: dict[str, int] = {}
        if self._label:
            self._find_classes(self._label, schema, related)
        found = {
            "image": self._image,
            "caption": records.caption_columns(schema.names, options),
            "label": self._label and self._has_labels(self._label),
        }
        self.fields = frozenset({*schema.names} - found.keys() | {n for n in found if found[n]})

    def _usable_rows(self, number: int) -> range | np.ndarray:
        table = self._table(number)
        if {"status", "error_message"} <= {*table.column_names}:  # img2dataset's failed downloads
            return np.flatnonzero(table["status"].to_numpy() == "success")
        return range(len(table))

    def _find_classes(self, column: str, schema: Any, related: Sequence[Path]) -> None:
        feature = _features(schema).get(column)
        if isinstance(feature, dict) and feature.get("names"):
            self.classes = feature["names"]
        elif (
            "string" in str(schema.field(column).type) and not schema.field(column).type.num_fields
        ):
            tables = (_load(path, [column]) for path in related)
            columns = (table[column] for table in tables if column in table.column_names)
            self.classes = records.class_names(v for c in columns for v in c.unique().to_pylist())
            self._numbers = {name: number for number, name in enumerate(self.classes)}

    def _has_labels(self, column: str) -> bool:
        tables = map(self._table, range(len(self._paths)))
        return any(
            records.read_label(value.as_py(), self._numbers) is not None
            for table in tables
            if column in table.column_names
            for value in table[column]
        )

    def _table(self, number: int) -> Any:
        if number not in self._tables:
            self._tables[number] = _load(self._paths[number])
        return self._tables[number]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_tables": {}}

    def __len__(self) -> int:
        return int(self._ends[-1])

    def _locate(self, index: int) -> tuple[int, int]:
        number = int(np.searchsorted(self._ends, index, side="right"))
        return number, int(self._rows[number][index - self._ends[number]])

    def key(self, index: int) -> str:
        number, row = self._locate(index)
        return f"{self._originals[number].name}/{row}"

    def __getitem__(self, index: int) -> Sample:
        number, position = self._locate(index)
        try:
            [row] = self._table(number).slice(position, 1).to_pylist()
        except ValueError as error:
            raise BadSample(f"its row cannot be read: {error}") from error
        image = _image_file(row.get(self._image), self._originals[number].parent)
        return Sample(
            self.key(index),
            load_image=None if image is None else partial(decode_image, image),
            captions=records.read_captions(row, self._options),
            label=records.read_label(row.get(self._label), self._numbers),
            metadata={k: v for k, v in row.items() if not isinstance(v, bytes | dict)},
            members={name: value for name, value in row.items() if value is not None},
            path=image if isinstance(image, Path) else None,
        )


def _image_file(cell: Any, folder: Path) -> bytes | Path | None:
    if isinstance(cell, list):
        cell = cell[0] if cell else None
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    return folder / cell if isinstance(cell, str) else cell
