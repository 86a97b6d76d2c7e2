"""How the first release listed data. Its runs and caches go on with these samples and labels.

It finds splits only at the top, takes any first-level folders for classes in text order, and reads
only the tables named metadata. What this gives may never change.
"""

import csv
import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gencore.data.formats import records
from gencore.data.formats.file_lists import comparable, digest, entries, extension, is_image, walk
from gencore.data.formats.file_trees import FileTree
from gencore.data.formats.image_folder import list_images, side_files
from gencore.data.formats.local_paths import recognise
from gencore.data.formats.metadata_tables import Row, Table, merged
from gencore.data.formats.shard_patterns import expand_braces
from gencore.data.formats.shards import TARS, can_be_indexed, open_shards
from gencore.data.formats.splits import SplitChoice, split_in_name, split_word
from gencore.data.formats.tar_indexed import list_members, list_tar
from gencore.data.formats.tar_streamed import TarStreams
from gencore.data.open import list_samples
from gencore.data.source import Source
from gencore.errors import UserError
from gencore.migrations.records import FIRST_RULES_NOTE, has_first_rules
from gencore.migrations.settings import upgraded_source
from gencore.secrets import REMOTE
from gencore.settings.data_options import DataOptions

_MARK = ".listed-by-0.1"
_TABLES = ("metadata.jsonl", "metadata.csv", "metadata.tsv")
_NOT_CLASSES = ("images", "imgs", "annotations", "captions", "labels")


def with_first_rules(options: DataOptions, run: Path | None = None) -> DataOptions:
    """The folder of the `run` itself is no data, since it was empty when the data was listed."""
    return replace(options, lister=partial(_list, os.path.realpath(run) if run else None))


def for_cache(options: DataOptions, manifest: dict[str, Any]) -> DataOptions:
    options = replace(options, plain_images=True) if manifest["source"]["plain_images"] else options
    return with_first_rules(options) if has_first_rules(manifest) else options


def for_model(options: DataOptions, stored: Mapping[str, Any]) -> DataOptions:
    """`options` with the `stored` settings for reading data."""
    stored = upgraded_source(stored)
    options = replace(options, **{key: stored[key] for key in stored.keys() - {"reader"}})
    # The second release added `table`, and `reader`, which is 1 in the runs that it took over.
    is_first = "table" not in stored or stored.get("reader") == 1
    if is_first:
        return with_first_rules(options)
    return replace(options, lister=_list_as_spelled) if "reader" in stored else options


def for_run(options: DataOptions, stored: Mapping[str, Any], run: Path, marks: bool) -> DataOptions:
    """Later checkpoints do not tell these rules, which streams and held-out data still need."""
    lister = for_model(DataOptions(), stored).lister
    if lister in (None, _list_as_spelled) and not (run / _MARK).exists():
        return replace(options, lister=options.lister or lister)
    if marks:
        (run / _MARK).touch()
    return with_first_rules(options, run)


def _list_as_spelled(data: str, paths: list[str], choice: SplitChoice) -> Source:
    """The second release took each spelling of a name for a class."""
    return list_samples(data, paths, replace(choice, class_key=str))


def _list(run: str | None, data: str, paths: list[str], choice: SplitChoice) -> Source:
    choice.inventory.note(FIRST_RULES_NOTE)
    choice = replace(choice, class_order=sorted, class_key=str, special_columns=())
    tars = [path for path in paths if path.lower().endswith(TARS)]
    if os.path.isdir(data):
        return _open_folder(Path(paths[0]), choice, run)
    if shards := tars or [path for path in paths if extension(path) == "parquet"]:
        return _open_files(shards, None, choice)
    if paths and os.path.basename(paths[0]).lower() in _TABLES:
        return _open_folder(Path(paths[0]).parent, choice, run)
    if paths or not data.startswith(REMOTE) or data.startswith("hf:"):
        return list_samples(data, paths, choice)
    stream = _Streams(expand_braces(data), choice, address=data)
    stream.fingerprint = digest([re.sub(r"\?\S*", "", data)])
    return stream


def _at_first_dot(name: str) -> tuple[str, str]:
    folder, slash, file = name.rpartition("/")
    stem, _, field = file.partition(".")
    return folder + slash + stem, field.lower()


class _Streams(TarStreams):
    def _check_packed_folder(self, sample: Any, name: str) -> None:
        """Any tar was a shard."""

    def _split_name(self, name: str) -> tuple[str | None, str]:
        key, field = _at_first_dot(name)
        return key if field else None, field


class _Table(Table):
    def _records(self, lines: list[str], at: int, delimiter: str) -> Iterator[Any]:
        """A quote runs on until the next one, over any number of rows."""
        reader = csv.reader(lines[at:], delimiter=delimiter, skipinitialspace=True)
        return ((at + reader.line_num, [cell.strip() for cell in cells]) for cells in reader)


def _open_shards(paths: Sequence[str], related: Sequence[str], choice: SplitChoice) -> Source:
    if not paths[0].lower().endswith(TARS):
        return open_shards(paths, [*paths, *related], choice)
    if not can_be_indexed(paths, choice):
        return _Streams(paths, choice)
    listings = map(list_tar, paths)
    return list_members(paths, listings, choice, lambda names, _: [*map(_at_first_dot, names)])[0]


def _open_folder(root: Path, choice: SplitChoice, run: str | None) -> Source:
    if (known := recognise(root, choice)) is not None:
        return known
    folders = _subfolders(root)
    names = (entry.name.lower() for entry in entries(root))
    has_own = any(is_image(name) or name.endswith((*TARS, ".parquet", *_TABLES)) for name in names)
    if (splits := _split_folders(folders)) and (len(splits) > 1 or not has_own):
        root = root / choice.choose(splits)
    elif split_word(root.name):
        splits = _split_folders(_subfolders(root.parent)) or [root.name]
        choice.choose([root.name])
    elif len(folders) == 1 and not has_own and not (root / folders[0]).is_symlink():
        return _open_folder(root / folders[0], choice, run)
    else:
        return _open_contents(root, [], choice, run)
    siblings = [root.with_name(name) for name in splits]
    source = recognise(root, choice) or _open_contents(root, siblings, choice, run)
    source.split = root.name
    return source


def _open_files(paths: Sequence[str], root: Path | None, choice: SplitChoice) -> Source:
    """Shards, of which the names tell the split if every one has it."""
    splits = {}
    for path in paths:
        name = path.removeprefix(str(root)) if root else os.path.basename(path)
        splits[path] = split_in_name(name, shard=True)
    groups = set(splits.values())
    split = None
    if None not in groups and any(split_word(str(group)) for group in groups):
        split = choice.choose(list(map(str, groups)))
    source = _open_shards([p for p in paths if split in (None, splits[p])], paths, choice)
    source.split = split
    return source


def _subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in entries(folder) if entry.is_dir()]


def _split_folders(names: Sequence[str]) -> list[str]:
    splits = [name for name in names if split_word(name)]
    others = len(names) - len(splits)
    return splits if not others or len(splits) >= max(2, others) else []


def _open_contents(root: Path, splits: list[Path], choice: SplitChoice, run: str | None) -> Source:
    def enter(folder: str) -> Sequence[str]:
        choice.inventory.watch(folder)
        return ["/"] if os.path.realpath(folder) == run else []

    files = list(walk(root, enter))
    for folder in (root.parent, *splits) if splits else ():
        choice.inventory.watch(folder)
    images = list(filter(is_image, files))
    shards = [name for name in files if name.lower().endswith(TARS)] or [
        n for n in files if extension(n) == "parquet" and not (root / n).with_suffix("").is_dir()
    ]
    if shards and len(images) < 3 * len(shards):
        paths = [str(root / name) for name in shards]
        if not splits:
            return _open_files(paths, root, choice)
        related = [str(s / n) for s in splits for n in walk(s) if extension(n) == "parquet"]
        return _open_shards(paths, related, choice)
    if not images:
        raise UserError(f"{root} holds no images or shards. Check that the data is still there.")
    tables = [name for name in files if posixpath.basename(name).lower() in _TABLES]
    tables += [f"../{path.name}" for path in _tables_in(root.parent)] if splits else []
    rows = _rows_by_image(root, tables, images, choice)
    images = sorted({*images, *(n for n in rows if is_image(n) or os.path.isfile(root / n))})
    classes, values = _classes(files, images, rows, splits, choice)
    numbers = {name.strip(): number for number, name in enumerate(classes)}
    labels = {n: records.read_label(v, numbers) for n, v in zip(images, values, strict=True)}
    sides = side_files(files, images, choice.options)
    used = {*images, *tables, *(side for names in sides.values() for side in names)}
    choice.inventory.note_unread(name for name in files if name not in used)
    choice.inventory.captions_from = ", ".join(tables[:3]) or None
    return list_images(FileTree(root), labels, sides, rows, classes, choice)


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


def _table(path: Path, choice: SplitChoice) -> _Table:
    choice.inventory.watch(path)
    return _Table(path, path.read_bytes(), choice, lambda cell: False)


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
