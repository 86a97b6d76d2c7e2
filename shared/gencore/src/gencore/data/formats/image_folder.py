"""Folders of images: flat or by class, with captions beside them or in a metadata file."""

import json
import os
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from gencore.console import warn
from gencore.data.formats import records
from gencore.data.formats.file_lists import (
    PackedStrings,
    digest,
    entries,
    extension,
    is_image,
    list_names,
    subfolders,
)
from gencore.data.formats.metadata_tables import METADATA_NAMES, Row, comparable, read_rows
from gencore.data.images import decode_image
from gencore.data.source import BadSample, IndexedSource, Sample
from gencore.settings.data_options import DataOptions

_SIDE_SUFFIXES = ("txt", "caption", "json", "cls")
_NOT_CLASSES = ("images", "imgs", "annotations", "captions", "labels")
_PROBES = 64


class ImageFolder(IndexedSource):
    kind = "image folder"

    def __init__(
        self, root: Path, files: Mapping[str, int], options: DataOptions, splits: Sequence[Path]
    ) -> None:
        """`files` has the sizes of all files under `root`; `splits` share its classes."""
        self._root, self._options = root, options
        images = [name for name in files if is_image(name)]
        rows = _rows_by_image(root, files, images, options, bool(splits))
        if absent := [
            name for name in rows if name not in files and not os.path.isfile(root / name)
        ]:
            warn(f"The metadata in {root} names files that are not there: {list_names(absent, 3)}.")
        images = sorted({*images, *filter(is_image, rows), *(rows.keys() - absent)})
        side_files = _side_files(files, images, options)
        self._names = PackedStrings(images)
        self._side_files = PackedStrings("\0".join(names) for names in side_files)
        self._rows = PackedStrings(
            json.dumps(rows[name]) if name in rows else "" for name in images
        )
        self._labels = self._find_labels(images, rows, files, splits)
        self.fields = self._find_fields(side_files, rows.values())
        self.fingerprint = digest(
            (comparable(name), files.get(name), [files[side] for side in sides], self._rows[index])
            for index, (name, sides) in enumerate(zip(images, side_files, strict=True))
        )
        self.fingerprint = digest([self.fingerprint, self._labels.tobytes()])

    def _find_labels(
        self,
        images: list[str],
        rows: dict[str, Row],
        files: Mapping[str, int],
        splits: Sequence[Path],
    ) -> np.ndarray:
        """Labels from the metadata file or else from folders, with -1 for none; sets `classes`."""
        values: list[object] = []
        if column := records.label_column({n for row in rows.values() for n in row}, self._options):
            values = [rows.get(name, {}).get(column) for name in images]
            tables = [p for f in splits for p in (*_tables_in(f), *_tables_in(f.parent))]
            others = [r.get(column) for p in set(tables) for _, r in read_rows(p, self._options)]
            self.classes = records.class_names(values + others)
        elif not self._options.label_column and not _is_sharded(images, files):
            tops = [comparable(name.partition("/")[0]) if "/" in name else "" for name in images]
            names = {top for top in tops if top and top.lower() not in _NOT_CLASSES}
            if names and splits:
                names = {comparable(name) for split in splits for name in subfolders(split)}
                names = {name for name in names if name.lower() not in _NOT_CLASSES}
            if len(names) > 1:
                self.classes, values = sorted(names), list(tops)
        numbers = {name.strip(): number for number, name in enumerate(self.classes)}
        labels = np.full(len(images), -1, np.int64)
        for index, value in enumerate(values):
            if (label := records.read_label(value, numbers)) is not None:
                labels[index] = label
        return labels

    def _find_fields(self, side_files: list[list[str]], rows: Iterable[Row]) -> frozenset[str]:
        fields = {"image", *(column for row in rows for column in row)}
        fields |= {extension(name) for names in side_files for name in names}
        captioned = records.caption_columns(fields, self._options)
        fields -= {"caption", "label"}
        if captioned:
            fields.add("caption")
        if (self._labels >= 0).any():
            fields.add("label")
        described = [index for index, names in enumerate(side_files) if names]
        for index in described[:: len(described) // _PROBES + 1]:
            try:
                fields |= records.fields_of(self[index])
            except BadSample as error:
                self.unreadable = f"{self.key(index)}: {error}"
        return frozenset(fields)

    def __len__(self) -> int:
        return len(self._names)

    def key(self, index: int) -> str:
        return self._names[index]

    def __getitem__(self, index: int) -> Sample:
        name = self._names[index]
        sides = filter(None, self._side_files[index].split("\0"))
        members = {extension(side): _read(self._root / side) for side in sides}
        sample = records.sample_from_members(name, members, self._options)
        if text := self._rows[index]:
            row = json.loads(text)
            sample.metadata = {**(sample.metadata or {}), **row}
            captions = records.read_captions(row, self._options)
            sample.captions = captions if any(captions) else sample.captions or captions
        if self.classes or self._labels[index] >= 0:
            sample.label = int(self._labels[index]) if self._labels[index] >= 0 else None
        sample.path = self._root / name
        sample.load_image = partial(decode_image, sample.path)
        return sample


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > records.MAX_MEMBER_BYTES:
            raise BadSample(f"{path.name} is larger than {records.MAX_MEMBER_BYTES >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise BadSample(f"{path.name} cannot be read: {error.strerror}") from error


def _side_files(files: Iterable[str], images: list[str], options: DataOptions) -> list[list[str]]:
    """For each image, the files named like it: a.txt or a.jpg.txt for a.jpg."""
    suffixes = {*_SIDE_SUFFIXES, *map(records.plain, (options.caption_column or "").split(","))}
    by_stem: dict[str, list[str]] = {}
    for name in files:
        if extension(name) in suffixes:
            by_stem.setdefault(comparable(name.rpartition(".")[0]), []).append(name)
    if not by_stem:
        return [[]] * len(images)
    return [
        by_stem.get(name.rpartition(".")[0], []) + by_stem.get(name, [])
        for name in map(comparable, images)
    ]


def _is_sharded(images: list[str], files: Mapping[str, int]) -> bool:
    """Whether the folders are img2dataset's numbered shards, which are not classes."""
    folder = images[0].partition("/")[0] if images else ""
    return bool(re.fullmatch(r"\d{5,}", folder)) and (
        f"{folder}_stats.json" in files or bool(re.match(rf"{folder}/{folder}\d+\.", images[0]))
    )


def _tables_in(folder: Path) -> list[Path]:
    return [Path(entry) for entry in entries(folder) if entry.name.lower() in METADATA_NAMES]


def _rows_by_image(
    root: Path, files: Iterable[str], images: list[str], options: DataOptions, is_split: bool
) -> dict[str, Row]:
    tables = [name for name in files if posixpath.basename(name).lower() in METADATA_NAMES]
    if is_split:
        tables += [f"../{path.name}" for path in _tables_in(root.parent)]
    if not tables:
        return {}
    spellings = _spellings(images)
    rows: dict[str, Row] = {}
    for table in tables:
        for written, row in read_rows(root / table, options):
            name = comparable(posixpath.join(posixpath.dirname(table), written))
            name = name.removeprefix(f"{root}/").removeprefix(f"../{comparable(root.name)}/")
            if table.startswith("../") and name.startswith("../"):
                continue  # The row belongs to another split.
            name = spellings.get(name) or spellings.get(name.lower()) or name
            rows[name] = _merged(rows[name], row, options) if name in rows else row
    return rows


def _spellings(images: list[str]) -> dict[str, str | None]:
    """Images by their path, and where that is unambiguous, in lower case or by name alone."""
    spellings: dict[str, str | None] = {}
    for image in images:
        path = comparable(image).lower()
        for loose in {path, posixpath.basename(path), path.rpartition(".")[0]}:
            spellings[loose] = None if loose in spellings else image
    return spellings | {comparable(image): image for image in images}


def _merged(first: Row, second: Row, options: DataOptions) -> Row:
    """Several rows for one image give it several captions."""
    row = {**second, **first}
    captions = records.read_captions(first, options) + records.read_captions(second, options)
    for column in records.caption_columns(row, options)[:1]:
        row[column] = list(dict.fromkeys(captions))
    return row
