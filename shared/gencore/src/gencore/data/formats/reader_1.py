"""How version 0.1 listed a folder. Its runs and caches go on with these samples and labels.

It finds splits only at the top, takes any first-level folders for classes in text order, and reads
only the tables named metadata. Nothing here may change.
"""

import os
import posixpath
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gencore.data.formats import records
from gencore.data.formats.class_folders import folder_of
from gencore.data.formats.file_lists import comparable, entries, extension, is_image, walk
from gencore.data.formats.file_trees import Folder
from gencore.data.formats.image_folder import ImageFolder, side_files
from gencore.data.formats.metadata_tables import Row, Table, merged
from gencore.data.formats.shards import TARS, open_shards
from gencore.data.formats.splits import SplitChoice, split_in_name, split_word
from gencore.errors import UserError
from gencore.locks import holds_lock

_TABLES = ("metadata.jsonl", "metadata.csv", "metadata.tsv")
_NOT_CLASSES = ("images", "imgs", "annotations", "captions", "labels")


def open_folder(root: Path, choice: SplitChoice, recognise: Callable[[Path], Any]) -> Any:
    """`recognise` opens the layouts that both readers share, or gives None."""
    if (known := recognise(root)) is not None:
        return known
    choice.inventory.watch(root)
    folders = _subfolders(root)
    names = (entry.name.lower() for entry in entries(root))
    has_own = any(is_image(name) or name.endswith((*TARS, ".parquet", *_TABLES)) for name in names)
    if (splits := _split_folders(folders)) and (len(splits) > 1 or not has_own):
        root = root / choice.choose(splits)
    elif split_word(root.name):
        splits = _split_folders(_subfolders(root.parent)) or [root.name]
        choice.choose([root.name])
    elif len(folders) == 1 and not has_own and not (root / folders[0]).is_symlink():
        return open_folder(root / folders[0], choice, recognise)
    else:
        return _open_contents(root, [], choice)
    source = recognise(root) or _open_contents(root, [root.with_name(n) for n in splits], choice)
    source.split = root.name
    return source


def open_files(paths: Sequence[str], root: Path | None, choice: SplitChoice) -> Any:
    """Shards, of which the names tell the split if every one has it."""
    splits = {}
    for path in paths:
        name = path.removeprefix(str(root)) if root else os.path.basename(path)
        splits[path] = split_in_name(name, shard=True)
    groups = set(splits.values())
    split = None
    if None not in groups and any(split_word(str(group)) for group in groups):
        split = choice.choose(list(map(str, groups)))
    source = open_shards([p for p in paths if split in (None, splits[p])], paths, choice)
    source.split = split
    return source


def _subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in entries(folder) if entry.is_dir()]


def _split_folders(names: Sequence[str]) -> list[str]:
    splits = [name for name in names if split_word(name)]
    others = len(names) - len(splits)
    return splits if not others or len(splits) >= max(2, others) else []


def _open_contents(root: Path, splits: Sequence[Path], choice: SplitChoice) -> Any:
    files = list(walk(root, skip=holds_lock))  # This run had written nothing when it began.
    inner = set(map(folder_of, files))
    folders = {root / above for name in inner for above in Path(name, "x").parents}
    for folder in {root, root.parent, *splits, *folders} if splits else {root, *folders}:
        choice.inventory.watch(folder)
    images = list(filter(is_image, files))
    shards = [name for name in files if name.lower().endswith(TARS)] or [
        n for n in files if extension(n) == "parquet" and not (root / n).with_suffix("").is_dir()
    ]
    if shards and len(images) < 3 * len(shards):
        paths = [str(root / name) for name in shards]
        if not splits:
            return open_files(paths, root, choice)
        related = [str(s / n) for s in splits for n in walk(s) if extension(n) == "parquet"]
        return open_shards(paths, related, choice)
    if not images:
        raise UserError(f"{root} holds no images or shards. Check that the data is still there.")
    tables = [name for name in files if posixpath.basename(name).lower() in _TABLES]
    tables += [f"../{path.name}" for path in _tables_in(root.parent)] if splits else []
    rows = _rows_by_image(root, tables, images, choice)
    images = sorted({*images, *(n for n in rows if is_image(n) or os.path.isfile(root / n))})
    classes, values = _classes(files, images, rows, splits, choice)
    numbers = {name.strip(): number for number, name in enumerate(classes)}
    labels = [records.read_label(value, numbers) for value in values]
    sides = side_files(files, images, choice.options)
    used = {*images, *tables, *(side for names in sides.values() for side in names)}
    choice.inventory.note_unread(name for name in files if name not in used)
    choice.inventory.captions_from = ", ".join(tables[:3]) or None
    return ImageFolder(Folder(root), images, sides, rows, labels, classes, choice)


def _classes(
    files: list[str],
    images: list[str],
    rows: dict[str, Row],
    splits: Sequence[Path],
    choice: SplitChoice,
) -> tuple[list[str], Sequence[object]]:
    """The classes, and each image's name or number of one."""
    if column := records.label_column({n for row in rows.values() for n in row}, choice.options):
        values = [rows.get(name, {}).get(column) for name in images]
        tables = {p for folder in splits for p in (*_tables_in(folder), *_tables_in(folder.parent))}
        others = [row.get(column) for path in tables for _, row in _table(path, choice).rows]
        choice.inventory.classes_from = f"the metadata's column {column}"
        return records.class_names(values + others, choice), values
    first = images[0].partition("/")[0]
    is_img2dataset = re.fullmatch(r"\d{5,}", first) and (
        f"{first}_stats.json" in files or re.match(rf"{first}/{first}\d+\.", images[0])
    )
    tops = [comparable(name.partition("/")[0]) if "/" in name else "" for name in images]
    names = {top for top in tops if top and top.lower() not in _NOT_CLASSES}
    if names and splits:
        names = {comparable(name) for split in splits for name in _subfolders(split)}
        names = {name for name in names if name.lower() not in _NOT_CLASSES}
    if len(names) < 2 or is_img2dataset or choice.options.label_column:
        return [], [None] * len(images)
    choice.inventory.classes_from = "the folders' names"
    return sorted(names), tops


def _tables_in(folder: Path) -> list[Path]:
    return [Path(entry) for entry in entries(folder) if entry.name.lower() in _TABLES]


def _table(path: Path, choice: SplitChoice) -> Table:
    choice.inventory.watch(path)
    return Table(path, path.read_bytes(), choice, lambda cell: False)


def _rows_by_image(
    root: Path, tables: list[str], images: list[str], choice: SplitChoice
) -> dict[str, Row]:
    spellings: dict[str, str | None] = {}
    for image in images if tables else ():
        path = comparable(image).lower()
        for loose in {path, posixpath.basename(path), path.rpartition(".")[0]}:
            spellings[loose] = None if loose in spellings else image
    spellings |= {comparable(image): image for image in images}
    rows: dict[str, Row] = {}
    for table in tables:
        for written, row in _table(root / table, choice).rows:
            name = comparable(posixpath.join(posixpath.dirname(table), written))
            name = name.removeprefix(f"{root}/").removeprefix(f"../{comparable(root.name)}/")
            if not (table.startswith("../") and name.startswith("../")):  # else another split's
                name = spellings.get(name) or spellings.get(name.lower()) or name
                rows[name] = merged(rows[name], row, choice.options) if name in rows else row
    return rows
