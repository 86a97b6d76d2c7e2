"""Folders of images: flat or by class, with captions beside them or in a table."""

import json
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from gencore.data.formats import records
from gencore.data.formats.class_folders import companions, folder_classes, folder_of
from gencore.data.formats.file_lists import PackedStrings, comparable, digest, extension, is_image
from gencore.data.formats.file_trees import Archive, FileTree
from gencore.data.formats.image_tables import read_tables
from gencore.data.formats.metadata_tables import Row
from gencore.data.formats.splits import SplitChoice, locate_splits, split_in_name
from gencore.data.images import decode_image
from gencore.data.inventory import UNREADABLE_PICTURES
from gencore.data.source import BadSample, IndexedSource, Sample
from gencore.settings.data_options import DataOptions

MOST_SIZES = 100_000  # Each start asks for the size of this many images; of more, for a spread.
_SIDE_SUFFIXES = ("txt", "caption", "json", "cls")
_PROBES = 64


class ImageFolder(IndexedSource):
    kind = "image folder"

    def __init__(
        self,
        tree: FileTree,
        images: Sequence[str],
        sides: Mapping[str, list[str]],
        rows: Mapping[str, Row],
        labels: Sequence[int | None],
        classes: Sequence[str],
        choice: SplitChoice,
        prefix: str = "",
    ) -> None:
        """`sides` are the files beside each image. Keys leave out their shared `prefix`."""
        self._tree, self._options, self._prefix = tree, choice.options, prefix
        self.classes, self._names = classes, PackedStrings(images)
        self._side_files = PackedStrings("\0".join(sides.get(name, ())) for name in images)
        self._rows = PackedStrings(
            json.dumps(rows[name]) if name in rows else "" for name in images
        )
        self._labels = np.array([-1 if label is None else label for label in labels], np.int64)
        if isinstance(tree, Archive):
            self.kind = "archive of images"
        stride = 1 if choice.options.reader == 1 else -(-len(images) // MOST_SIZES)

        def identity(index: int, name: str) -> tuple[object, ...]:
            files = [] if index % stride else [name, *sides.get(name, ())]
            size, *sizes = [tree.watch(file, choice.inventory) for file in files] or [None]
            return comparable(name.removeprefix(prefix)), size, sizes, self._rows[index]

        listed = digest(identity(index, name) for index, name in enumerate(images))
        self.fingerprint = digest([listed, self._labels.tobytes()])

        fields = {"image", *(column for name in images for column in rows.get(name, ()))}
        fields |= {extension(side) for name in images for side in sides.get(name, ())}
        captioned = records.caption_columns(fields, self._options)
        fields -= {"caption", "label"}
        fields |= {"caption"} if captioned else set()
        fields |= {"label"} if (self._labels >= 0).any() else set()
        described = [index for index, name in enumerate(images) if name in sides]
        for index in described[:: len(described) // _PROBES + 1]:
            try:
                fields |= records.survey(self[index], choice)
            except BadSample as error:
                self.unreadable = f"{self.key(index)}: {error}"
        self.fields = frozenset(fields)

    def __len__(self) -> int:
        return len(self._names)

    def key(self, index: int) -> str:
        return self._names[index].removeprefix(self._prefix)

    def _sides(self, index: int) -> Iterator[str]:
        return filter(None, self._side_files[index].split("\0"))

    def __getitem__(self, index: int) -> Sample:
        members = {extension(side): self._tree.read(side) for side in self._sides(index)}
        sample = records.sample_from_members(self.key(index), members, self._options)
        if text := self._rows[index]:
            row = json.loads(text)
            sample.metadata = {**(sample.metadata or {}), **row}
            captions = records.read_captions(row, self._options)
            sample.captions = captions if any(captions) else sample.captions or captions
        if self.classes or self._labels[index] >= 0:
            sample.label = int(self._labels[index]) if self._labels[index] >= 0 else None
        sample.path = self._tree.path(self._names[index])
        sample.encoded = None if sample.path else self._tree.read(self._names[index])
        sample.load_image = partial(decode_image, sample.path or sample.encoded or b"")
        return sample

    def files(self, indices: Iterable[int] | None = None) -> Iterable[Path]:
        if isinstance(self._tree, Archive):
            return [self._tree.root]
        chosen = range(len(self)) if indices is None else indices
        return (self._tree.root / n for i in chosen for n in (self._names[i], *self._sides(i)))


def side_files(
    files: Iterable[str], images: Iterable[str], options: DataOptions
) -> dict[str, list[str]]:
    """For each image that has any, the files named like it: a.txt or a.jpg.txt for a.jpg."""
    suffixes = {*_SIDE_SUFFIXES, *map(records.plain, (options.caption_column or "").split(","))}
    by_stem: dict[str, list[str]] = {}
    for name in files:
        if extension(name) in suffixes:
            by_stem.setdefault(comparable(name.rpartition(".")[0]), []).append(name)
    found = {}
    for image in images if by_stem else ():
        name = comparable(image)
        if sides := by_stem.get(name.rpartition(".")[0], []) + by_stem.get(name, []):
            found[image] = sides
    return found


def _splits_by_name(splits: Mapping[str, str | None]) -> Mapping[str, str | None]:
    """For train_1.png beside test_1.png, if every name tells a split and no folder does."""
    if any(splits.values()) or not all(split_in_name(n.rpartition("/")[2]) for n in splits):
        return {}
    named = {name: split_in_name(name.rpartition("/")[2]) for name in splits}
    return named if len(set(named.values())) > 1 else {}


def open_images(
    tree: FileTree, files: Sequence[str], choice: SplitChoice, only: str = ""
) -> ImageFolder:
    """Make sense of all `files` of all splits. `only` is the split's folder that the user named."""
    options, inventory = choice.options, choice.inventory
    pictures = list(filter(is_image, files))
    places = locate_splits(map(folder_of, files), map(folder_of, pictures))
    sides = side_files(files, pictures, options)
    beside = {side for names in sides.values() for side in names}
    others = [name for name in files if not is_image(name) and name not in beside]
    left_out = companions(pictures, inventory)
    splits = {name: places[folder_of(name)].split for name in pictures if name not in left_out}
    has_captions = any(extension(side) not in ("json", "cls") for side in beside)
    tables = read_tables(tree, others, splits, places, choice, has_captions=has_captions)
    every_image = [name for name in splits if folder_of(name) in places]

    split, images = choice.divide(tables.splits or _splits_by_name(splits) or splits, only)
    images.sort()
    column = records.label_column({n for row in tables.rows.values() for n in row}, options)
    classes: Sequence[str] = []
    labels: list[int | None] = [None] * len(images)
    if column:
        classes = records.class_names((r.get(column) for r in tables.rows.values()), choice)
        numbers = {name: number for number, name in enumerate(classes)}
        values = (tables.rows.get(name, {}).get(column) for name in images)
        labels = [records.read_label(value, numbers) for value in values]
        inventory.class_count = len(set(labels) - {None})
    elif not options.label_column and not tables.rules_out_folders:
        classes, by_folder = folder_classes(every_image, places, inventory)
        labels = [by_folder.get(folder_of(name)) for name in images]
        inventory.classes_from = "the folders' names" if classes else None

    # Keys, and so the fingerprint, do not depend on the folders that the data is wrapped in.
    tops = {places[folder].top for folder in set(map(folder_of, images)) if folder in places}
    above = tops if split else {*map(folder_of, images), *map(folder_of, tables.read & {*files})}
    shared = posixpath.commonpath([folder.lstrip("/") for folder in above] or [""])
    prefix = shared and f"{shared}/"
    source = ImageFolder(tree, images, sides, tables.rows, labels, classes, choice, prefix)
    source.split = split

    _note_gaps(source, images, sides, tables.rows, labels, choice)
    elsewhere = {
        f for f, place in places.items() if place.split not in (None, split) or (only and not f)
    }
    inventory.note_unread(
        n for n in others if n not in tables.read and folder_of(n) not in elsewhere
    )
    return source


def _note_gaps(
    source: ImageFolder,
    images: Sequence[str],
    sides: Mapping[str, list[str]],
    rows: Mapping[str, Row],
    labels: Sequence[int | None],
    choice: SplitChoice,
) -> None:
    """Name the images that lack what others have, and the caption files that are passed over."""
    inventory, bare, passed_over = choice.inventory, [], []
    for name in images if "caption" in source.fields else ():
        files = {extension(side): side for side in sides.get(name, ())}
        in_table = name in rows and records.caption_columns(rows[name], choice.options)
        in_files = records.caption_columns(files, choice.options) if files else []
        if not (in_table or in_files or "json" in files):
            bare.append(name)
        if in_files and in_table and any(records.read_captions(rows[name], choice.options)):
            in_files = []
        passed_over += [
            files[end] for end in ("txt", "caption") if end in files and end not in in_files
        ]
    inventory.note_files("Images without a caption, skipped where one is needed", bare)
    inventory.note_files("Caption files that were not read, as another caption wins", passed_over)
    if source.classes or inventory.classes_from:
        bare = [name for name, label in zip(images, labels, strict=True) if label is None]
        inventory.note_files("Images without a class, skipped where one is needed", bare)
    unreadable = [name for name in images if extension(name) in UNREADABLE_PICTURES]
    inventory.note_files("HEIC pictures cannot be opened", unreadable, "Convert them.")
