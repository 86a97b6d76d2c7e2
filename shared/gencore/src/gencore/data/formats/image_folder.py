"""Folders of images: flat or by class, with captions beside them or in a table."""

import json
import posixpath
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from gencore.data.formats import records
from gencore.data.formats.class_folders import companions, folder_classes
from gencore.data.formats.file_lists import (
    comparable,
    digest,
    extension,
    file_of,
    folder_of,
    is_image,
)
from gencore.data.formats.file_trees import FileTree
from gencore.data.formats.image_tables import read_tables
from gencore.data.formats.metadata_tables import Row
from gencore.data.formats.sample_table import SampleTable
from gencore.data.formats.splits import SplitChoice, locate_splits, split_in_name
from gencore.settings.data_options import DataOptions

MOST_SIZES = 100_000  # Each start asks for the size of this many images; of more, for a spread.
_SIDE_SUFFIXES = ("txt", "caption", "json", "cls")
_PROBES = 64


def list_images(
    tree: FileTree,
    labels: Mapping[str, int | None],
    sides: Mapping[str, list[str]],
    rows: Mapping[str, Row],
    classes: Sequence[str],
    choice: SplitChoice,
    prefix: str = "",
    stride: int = 1,
) -> SampleTable:
    """A table of the images that `labels` names. Their keys leave out their shared `prefix`.

    `sides` are the files beside each. The fingerprint has the sizes of one image in `stride`.
    """
    is_packed = tree.extents is not None
    kind = "archive of images" if is_packed else "image folder"
    table, fields = SampleTable(kind, tree.folder, choice), set[str]()
    table.containers, table.classes = [tree.root.name] if is_packed else [], classes
    table.labels = np.array([-1 if label is None else label for label in labels.values()], np.int64)

    def add(index: int, name: str) -> tuple[object, ...]:
        """Returns what the fingerprint has of the sample."""
        key, beside, row = name.removeprefix(prefix), sides.get(name, []), rows.get(name)
        table.add(key, tree.place(name), [(extension(s), *tree.place(s)) for s in beside], row)
        fields.update(row or (), map(extension, beside))
        measured = [] if index % stride else [name, *beside]
        size, *sizes = [tree.size(file, choice.inventory) for file in measured] or [None]
        return comparable(key), size, sizes, "" if row is None else json.dumps(row)

    listed = digest(add(index, name) for index, name in enumerate(labels))
    table.fingerprint = digest([listed, table.labels.tobytes()])
    has: dict[str, object] = {"caption": records.caption_columns(fields, choice.options)}
    has |= {"image": True, "label": (table.labels >= 0).any()}
    table.fields = frozenset(fields - has.keys() | {*filter(has.get, has)})
    described = [index for index, name in enumerate(labels) if name in sides]
    table.survey(described[:: len(described) // _PROBES + 1], choice)
    return table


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
    if any(splits.values()) or not all(split_in_name(file_of(name)) for name in splits):
        return {}
    named = {name: split_in_name(file_of(name)) for name in splits}
    return named if len(set(named.values())) > 1 else {}


def open_images(
    tree: FileTree, files: Sequence[str], choice: SplitChoice, only: str = ""
) -> SampleTable:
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
    labels: dict[str, int | None] = dict.fromkeys(images)
    if column:
        classes = records.class_names((r.get(column) for r in tables.rows.values()), choice)
        numbers = records.numbered(classes)
        labels = {
            n: records.read_label(tables.rows.get(n, {}).get(column), numbers) for n in images
        }
        inventory.class_count = len(set(labels.values()) - {None})
    elif not options.label_column and not tables.rules_out_folders:
        classes, by_folder = folder_classes(every_image, places, choice)
        labels = {name: by_folder.get(folder_of(name)) for name in images}
        inventory.classes_from = "the folders' names" if classes else None

    # Keys, and so the fingerprint, do not depend on the folders that the data is wrapped in.
    tops = {places[folder].top for folder in set(map(folder_of, images)) if folder in places}
    above = tops if split else {*map(folder_of, images), *map(folder_of, tables.read & {*files})}
    shared = posixpath.commonpath([folder.lstrip("/") for folder in above] or [""])
    prefix, stride = shared and f"{shared}/", -(-len(images) // MOST_SIZES)
    source = list_images(tree, labels, sides, tables.rows, classes, choice, prefix, stride)
    source.split = split

    _note_gaps(source, labels, sides, tables.rows, choice)
    elsewhere = {f for f, at in places.items() if at.split not in (None, split) or (only and not f)}
    unread = [
        name for name in others if name not in tables.read and folder_of(name) not in elsewhere
    ]
    inventory.note_unread(unread)
    inventory.count_lost(unread, pictures)
    return source


def _note_gaps(
    source: SampleTable,
    labels: Mapping[str, int | None],
    sides: Mapping[str, list[str]],
    rows: Mapping[str, Row],
    choice: SplitChoice,
) -> None:
    """Name the images that lack what others have, and the caption files that are passed over."""
    inventory, bare, passed_over = choice.inventory, [], []
    for name in labels if "caption" in source.fields else ():
        files = {extension(side): side for side in sides.get(name, ())}
        in_table = name in rows and records.caption_columns(rows[name], choice.options)
        in_files = records.caption_columns(files, choice.options) if files else []
        if not (in_table or in_files or "json" in files):
            bare.append(name)
        if in_files and in_table and any(records.read_captions(rows[name], choice.options)):
            in_files = []
        passed_over += [files[end] for end in files.keys() & {"txt", "caption"} - {*in_files}]
    inventory.note_files("Images without a caption, skipped where one is needed", bare)
    inventory.note_files("Caption files that were not read, as another caption wins", passed_over)
    if source.classes or inventory.classes_from:
        bare = [name for name, label in labels.items() if label is None]
        inventory.note_files("Images without a class, skipped where one is needed", bare)
