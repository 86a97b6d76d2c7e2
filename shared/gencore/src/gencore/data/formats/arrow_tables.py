"""Tables of images: parquet files and Hugging Face datasets, read through memory-mapped Arrow."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gencore.console import say
from gencore.data.formats import records
from gencore.data.formats.file_lists import cache_folder, digest, extension, file_digest
from gencore.data.formats.splits import SplitChoice, split_word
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


def parquet_rows(path: Path, raw: bytes) -> Iterator[dict[str, Any]]:
    """The rows of a table that describes image files, as JSON values."""
    with _reading(path) as arrow:
        for batch in arrow.parquet.ParquetFile(arrow.BufferReader(raw)).iter_batches(4096):
            yield from json.loads(json.dumps(batch.to_pylist(), default=str))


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
        self, kind: str, paths: Sequence[Path], related: Sequence[Path], choice: SplitChoice
    ) -> None:
        """`related` are the files of all splits, which share their classes."""
        options, inventory = choice.options, choice.inventory
        self.kind, self._options, self._originals = kind, options, list(paths)
        self._paths = list(paths)
        if kind == "parquet" and sum(p.stat().st_size for p in paths) > MAX_IN_MEMORY_BYTES:
            say(f"Copying the parquet files to {cache_folder()}, where single rows can be read.")
            self._paths = [_as_arrow(path) for path in paths]
        for path in (*self._paths, *related):
            inventory.watch(path)
        self._tables: dict[int, Any] = {}
        self._choose_rows(choice)
        self.fingerprint = digest([*map(file_digest, paths), *filter(None, [self.split])])

        schema = self._table(0).schema
        self._image = _image_column(schema, options)
        names = {*schema.names}
        for index in range(0, len(self), len(self) // 16 + 1):
            with suppress(BadSample):
                names |= self._row(index).keys()
        captions, self._label = (
            records.caption_columns(names, options),
            records.label_column(names, options),
        )
        self._numbers: dict[str, int] = {}
        if self._label in schema.names:
            self._find_classes(str(self._label), schema, related, choice)
        has_labels = self._label and (
            self._label not in schema.names or self._has_labels(self._label)
        )
        found = {"image": self._image, "caption": captions, "label": has_labels}
        self.fields = frozenset(names - found.keys() | {name for name in found if found[name]})
        inventory.captions_from = f"the column {', '.join(captions)}" if captions else None
        inventory.classes_from = f"the column {self._label}" if has_labels else None
        others = [f.name for f in schema if "bytes: " in str(f.type) and f.name != self._image]
        inventory.note_files(f"Columns of images that are not read beside {self._image}", others)

    def _choose_rows(self, choice: SplitChoice) -> None:
        """Leave out img2dataset's failed downloads, and the rows that name another split."""
        tables = [self._table(number) for number in range(len(self._paths))]
        masks = [np.ones(len(table), bool) for table in tables]
        for table, mask in zip(tables, masks, strict=True):
            if {"status", "error_message"} <= {*table.column_names}:
                mask &= table["status"].to_numpy() == "success"
        if failed := sum(int((~mask).sum()) for mask in masks):
            choice.inventory.note(
                f"Rows that img2dataset marked as failed are left out ({failed:,})."
            )
        if choice.options.reader > 1 and all("split" in table.column_names for table in tables):
            names = {str(v) for table in tables for v in table["split"].unique().to_pylist()}
            if len(set(map(split_word, names)) - {None}) > 1:
                self.split = choice.choose(names)
                for table, mask in zip(tables, masks, strict=True):
                    mask &= table["split"].to_numpy().astype(str) == self.split
        self._rows = np.concatenate([np.flatnonzero(mask) for mask in masks])
        self._ends = np.cumsum([mask.sum() for mask in masks])

    def _find_classes(
        self, column: str, schema: Any, related: Sequence[Path], choice: SplitChoice
    ) -> None:
        feature, kind = _features(schema).get(column), schema.field(column).type
        if isinstance(feature, dict) and feature.get("names"):
            self.classes = feature["names"]
        elif "string" in str(kind) and not kind.num_fields:
            tables = (_load(path, [column]) for path in related)
            columns = (table[column] for table in tables if column in table.column_names)
            values = (value for column in columns for value in column.unique().to_pylist())
            self.classes = records.class_names(values, choice)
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
        return len(self._rows)

    def _file(self, index: int) -> int:
        return int(np.searchsorted(self._ends, index, side="right"))

    def key(self, index: int) -> str:
        return f"{self._originals[self._file(index)].name}/{self._rows[index]}"

    def _row(self, index: int) -> dict[str, Any]:
        """With the keys of a `json` column, which is how `datasets` loads WebDataset's .json."""
        try:
            [row] = self._table(self._file(index)).slice(self._rows[index], 1).to_pylist()
        except ValueError as error:
            raise BadSample(f"its row cannot be read: {error}") from error
        nested = row.get("json") if self._options.reader > 1 else None
        if isinstance(nested, str | bytes):
            nested = records.read_json(nested.encode() if isinstance(nested, str) else nested)
        return {**nested, **row} if isinstance(nested, dict) else row

    def __getitem__(self, index: int) -> Sample:
        row = self._row(index)
        image = _image_file(row.get(self._image or ""), self._originals[self._file(index)].parent)
        return Sample(
            self.key(index),
            load_image=None if image is None else partial(decode_image, image),
            captions=records.read_captions(row, self._options),
            label=records.read_label(row.get(self._label or ""), self._numbers),
            metadata={k: v for k, v in row.items() if not isinstance(v, bytes | dict)},
            members={name: value for name, value in row.items() if value is not None},
            path=image if isinstance(image, Path) else None,
            encoded=image if isinstance(image, bytes) else None,
        )

    def files(self, indices: Iterable[int] | None = None) -> Iterator[Path]:
        yield from self._originals
        # A column of paths leaves the images in files of their own.
        for index in range(len(self)) if indices is None else indices:
            with suppress(BadSample):
                if (sample := self[index]).encoded:
                    return
                yield from filter(None, [sample.path])


def _image_file(cell: Any, folder: Path) -> bytes | Path | None:
    if isinstance(cell, list):
        cell = cell[0] if cell else None
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    return folder / cell if isinstance(cell, str) else cell
