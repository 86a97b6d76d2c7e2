"""Tables of images: parquet files and Hugging Face datasets, read through memory-mapped Arrow."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from gencore.console import say
from gencore.data.decoding import read_image
from gencore.data.formats import records
from gencore.data.formats.file_lists import cache_folder, digest, extension, file_digest
from gencore.data.formats.sample_table import SampleTable
from gencore.data.formats.splits import SplitChoice, split_word
from gencore.data.source import BadSample, Sample
from gencore.errors import UserError
from gencore.files import replacing
from gencore.hub import require

MAX_IN_MEMORY_BYTES = 64 << 20


@contextmanager
def reading(path: Path) -> Iterator[Any]:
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
    with reading(path) as arrow:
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
    say(f"Copying {path.name} to {cache_folder()}, where single rows can be read.")
    with reading(path) as arrow, arrow.parquet.ParquetFile(path, buffer_size=1 << 20) as file:
        try:
            with replacing(copy) as aside, arrow.ipc.new_stream(aside, file.schema_arrow) as writer:
                for batch in file.iter_batches(256, use_threads=False):
                    writer.write_batch(batch)
        except OSError as error:
            raise UserError(
                f"Cannot copy {path} to {copy.parent}: {error.strerror or error}. "
                "Set GENCORE_CACHE to a folder with room for the data."
            ) from error
    return copy


def list_rows(
    kind: str, paths: Sequence[str], related: Iterable[str], choice: SplitChoice
) -> "ArrowTable":
    """`related` are the files of all splits, which share their classes."""
    options, inventory = choice.options, choice.inventory
    for path in related:
        inventory.watch(path)
    table = ArrowTable(kind, Path(os.path.commonpath([*map(os.path.dirname, paths)])), choice)
    table.containers = [os.path.relpath(path, table.root) for path in paths]
    _add_rows(table, choice)
    table.fingerprint = digest([*map(file_digest, map(Path, paths)), *filter(None, [table.split])])

    schema = table.parts[0].schema
    structs = [field.name for field in schema if "bytes: " in str(field.type)]
    binary = [field.name for field in schema if str(field.type).endswith("binary")]
    texts = [field.name for field in schema if str(field.type).endswith("string")]
    image = records.image_column(structs + binary, options)
    if image is None:  # A column of paths comes last.
        is_guessed = structs and not options.image_column
        image = structs[0] if is_guessed else records.image_column(texts, options)
    table.details = {"image": image, "nested": "json" in choice.special_columns, "numbers": {}}
    names = {*schema.names}
    for index in range(0, len(table), len(table) // 16 + 1):
        with suppress(BadSample):
            names |= table.row(index).keys()
    captions, label = records.caption_columns(names, options), records.label_column(names, options)
    table.details["label"] = label
    has_labels = label and (label not in schema.names or _find_classes(table, related, choice))
    found = {"image": image, "caption": captions, "label": has_labels}
    table.fields = frozenset(names - found.keys() | {*filter(found.get, found)})
    inventory.captions_from = f"the column {', '.join(captions)}" if captions else None
    inventory.classes_from = f"the column {label}" if has_labels else None
    inventory.note_files(
        f"Columns of images that are not read beside {image}", {*structs} - {image}
    )
    return table


def _add_rows(table: "ArrowTable", choice: SplitChoice) -> None:
    """Leave out img2dataset's failed downloads, and the rows that name another split."""
    if all("split" in {*part.column_names} & {*choice.special_columns} for part in table.parts):
        names = {str(v) for part in table.parts for v in part["split"].unique().to_pylist()}
        table.split = choice.choose(names) if len({*map(split_word, names)} - {None}) > 1 else None
    failed = 0
    for number, part in enumerate(table.parts):
        is_kept, name = np.ones(len(part), bool), os.path.basename(table.containers[number])
        if {"status", "error_message"} <= {*part.column_names}:
            is_kept &= part["status"].to_numpy() == "success"
            failed += int((~is_kept).sum())
        if table.split:
            is_kept &= part["split"].to_numpy().astype(str) == table.split
        for row in np.flatnonzero(is_kept).tolist():
            table.add(f"{name}/{row}", number, row)
    if failed:
        choice.inventory.note(f"Rows that img2dataset marked as failed are left out ({failed:,}).")


def _find_classes(table: "ArrowTable", related: Iterable[str], choice: SplitChoice) -> bool:
    """Take them from Hugging Face's description or from the values. False if no row has one."""
    label, schema = table.details["label"], table.parts[0].schema
    with suppress(TypeError, KeyError, ValueError):
        described = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        table.classes = described[label]["names"] or ()
    kind = schema.field(label).type
    if not table.classes and "string" in str(kind) and not kind.num_fields:
        parts = (_load(Path(path), [label]) for path in related)
        columns = (part[label].unique().to_pylist() for part in parts if label in part.column_names)
        table.classes = records.class_names((v for column in columns for v in column), choice)
        table.details["numbers"] = records.numbered(table.classes)
    cells = (cell for part in table.parts if label in part.column_names for cell in part[label])
    return any(records.read_label(c.as_py(), table.details["numbers"]) is not None for c in cells)


class ArrowTable(SampleTable):
    """An entry holds the number of a file, and that of a row in it."""

    @cached_property
    def parts(self) -> list[Any]:
        paths = [self.root / name for name in self.containers]
        is_large = self.kind == "parquet" and sum(map(os.path.getsize, paths)) > MAX_IN_MEMORY_BYTES
        return [_load(_as_arrow(path) if is_large else path) for path in paths]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "parts"}

    def row(self, index: int) -> dict[str, Any]:
        """With the keys of a `json` column, which is how `datasets` loads WebDataset's .json."""
        number, place = self.entry(index)
        try:
            [row] = self.parts[number].slice(place, 1).to_pylist()
        except ValueError as error:
            raise BadSample(f"its row cannot be read: {error}") from error
        nested = row.get("json") if self.details["nested"] else None
        nested = records.read_json(nested) if isinstance(nested, str | bytes) else nested
        return {**nested, **row} if isinstance(nested, dict) else row

    def __getitem__(self, index: int) -> Sample:
        row = self.row(index)
        image = row.get(self.details["image"])
        if isinstance(image, list):
            image = image[0] if image else None
        if isinstance(image, dict):
            image = image.get("bytes") or image.get("path")
        if isinstance(image, str):
            image = (self.root / self.containers[self.entry(index)[0]]).parent / image
        return Sample(
            self.key(index),
            load_image=None if image is None else partial(read_image, image),
            captions=records.read_captions(row, self.options),
            label=records.read_label(row.get(self.details["label"]), self.details["numbers"]),
            metadata={k: v for k, v in row.items() if not isinstance(v, bytes | dict)},
            members={name: value for name, value in row.items() if value is not None},
            path=image if isinstance(image, Path) else None,
            encoded=image if isinstance(image, bytes) else None,
        )

    def files(self, indices: Iterable[int] | None = None) -> Iterator[Path]:
        yield from super().files()
        # A column of paths leaves the images in files of their own.
        for index in range(len(self)) if indices is None else indices:
            with suppress(BadSample):
                if (sample := self[index]).encoded:
                    return
                yield from filter(None, [sample.path])
