"""Finding the tables that describe a folder's images, and pairing their rows with the images."""

import itertools
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from gencore.data.formats import records
from gencore.data.formats.file_lists import (
    comparable,
    extension,
    file_of,
    folder_of,
    is_image,
    list_names,
)
from gencore.data.formats.file_trees import FileTree
from gencore.data.formats.metadata_tables import METADATA_NAMES, TABLE_SUFFIXES, Row, Table, merged
from gencore.data.formats.splits import Place, SplitChoice, may_be_split, split_word
from gencore.data.inventory import is_clutter
from gencore.errors import UserError

_MOST_CANDIDATES = 20  # More files of one ending in one folder are a file for each image.
_CAPTION_HINTS = ("caption", "prompt", "desc", "comment", "sentence", r"\b(alt|text|title)\b")
_RESULTS = re.compile(r"(?i)submission|pred(ict|\b|_)")  # a model's labels, not the data's


@dataclass
class ImageTables:
    rows: dict[str, Row] = field(default_factory=dict)
    """By image, for all splits."""
    read: set[str] = field(default_factory=set)
    splits: dict[str, str | None] = field(default_factory=dict)
    """Each image's split, if the tables tell it and the folders do not."""
    rules_out_folders: bool = False
    """NVIDIA's dataset.json says that the folders are no classes, even if it has no labels."""


class _ImageFinder:
    """Finds the image that a table means, however it spells the path."""

    def __init__(self, tree: FileTree, table: str, splits: Mapping[str, str | None]) -> None:
        self._tree, self._table, self._splits = tree, table, splits
        self._folder = folder_of(table)

    def path(self, written: str) -> str:
        path = comparable(posixpath.join(self._folder, written))
        return path.removeprefix(f"{self._tree.root}/")

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        near = [name for name in self._splits if name.startswith(f"{self._folder}/")]
        near = near or list(self._splits)
        if word := may_be_split(file_of(self._table)):  # train.csv beside train/
            near = [name for name in near if split_word(self._splits[name] or "") == word] or near
        found = defaultdict(list)
        for image in near:
            name = file_of(comparable(image).lower())
            found[name].append(image)
            found[name.rpartition(".")[0]].append(image)
        return found

    def __call__(self, written: str) -> str | None:
        if (path := self.path(written)) in self._splits:
            return path
        wanted = "/" + comparable(written).lower().lstrip("./")
        candidates = self._by_name.get(file_of(wanted), [])
        matches = []
        for image in candidates:
            if comparable(image) == path:
                return image
            full = "/" + comparable(image).lower()
            spellings = full, full.rpartition(".")[0]
            if any(one.endswith(wanted) or wanted.endswith(one) for one in spellings):
                matches.append(image)
        if not matches and (written.startswith(("/", "\\")) or written[1:2] == ":"):
            matches = candidates  # a path on another machine
        return matches[0] if len(matches) == 1 else path if self._tree.holds(path) else None


def read_tables(
    tree: FileTree,
    files: Sequence[str],
    splits: dict[str, str | None],
    places: Mapping[str, Place],
    choice: SplitChoice,
    *,
    has_captions: bool,
) -> ImageTables:
    """Read the tables among `files`. `splits` has each image's, and gains those that rows name."""
    options, inventory = choice.options, choice.inventory
    names = [name for name in files if file_of(name).lower() in METADATA_NAMES]
    names = _named_tables(tree, files, options.table) if options.table else names
    tables = {name: _read(tree, name, splits, choice) for name in names}
    if discovered := not tables:
        tables = _discover(tree, files, splits, choice, has_captions)
    found = ImageTables(rules_out_folders=any(table.is_nvidia for table in tables.values()))

    origins: dict[str, list[str]] = defaultdict(list)
    for name, table in tables.items():
        find, absent = _ImageFinder(tree, name, splits), []
        column_split = next(iter(records.find_columns(table.columns, ["split"])), None)
        named_split = may_be_split(file_of(name))
        renamed = _guess_columns(table, choice)
        for written, row in table.rows:
            if (image := find(written)) is None:
                absent.append(written)
                image = find.path(written)
                if discovered or not is_image(image) or folder_of(image) not in places:
                    continue
            if image not in splits:  # It has an unusual ending, lies outside, or is absent.
                place = places.get(folder_of(image)) or places.get(folder_of(name), Place())
                splits[image] = place.split
            row |= {ours: row.get(theirs) for ours, theirs in renamed.items()}
            earlier = found.rows.get(image)
            found.rows[image] = merged(earlier, row, options) if earlier else row
            if split := row.get(column_split or "") or named_split:
                found.splits[image] = str(split)
        inventory.note_files(f"Files that {name} names, but that are not there", absent)
        for role, column in _roles(table, choice).items():
            origins[role].append(f"{name} (column {column})")
    found.read = set(tables)
    inventory.captions_from = list_names(origins["caption"], 3) if origins["caption"] else None
    inventory.classes_from = list_names(origins["label"], 3) if origins["label"] else None
    told = any(map(split_word, set(map(str, found.splits.values())))) and not any(splits.values())
    found.splits = dict.fromkeys(splits) | found.splits if told else {}
    return found


def _named_tables(tree: FileTree, files: Sequence[str], typed: str) -> list[str]:
    """`--source.table`: a path in the data, the name of a file in each split, or any path."""
    if inside := [name for name in files if f"/{name}".endswith(f"/{comparable(typed)}")]:
        return inside
    for path in (tree.root / os.path.expanduser(typed), Path(typed)):
        if tree.extents is None and path.is_file():
            return [os.path.relpath(path, tree.root)]
    tables = [name for name in files if extension(name) in TABLE_SUFFIXES]
    raise UserError(
        f"--source.table {typed} is not a file in {tree.root}. Its tables: {list_names(tables)}."
    )


def _read(
    tree: FileTree, name: str, splits: Mapping[str, str | None], choice: SplitChoice
) -> Table:
    raw = tree.read(name, choice.inventory)
    find = _ImageFinder(tree, name, splits)
    return Table(tree.root / name, raw, choice, lambda cell: find(cell) in splits)


def _discover(
    tree: FileTree,
    files: Sequence[str],
    splits: Mapping[str, str | None],
    choice: SplitChoice,
    has_captions: bool,
) -> dict[str, Table]:
    """The tables of any name whose rows name these images, and give them captions or classes."""
    names = [n for n in files if extension(n) in TABLE_SUFFIXES and not is_clutter(n)]
    crowd = Counter((folder_of(name), extension(name)) for name in names)
    tables, rivals = {}, defaultdict(list)
    for name in names:
        if _RESULTS.search(name) or crowd[folder_of(name), extension(name)] > _MOST_CANDIDATES:
            continue
        try:
            table = _read(tree, name, splits, choice)
        except UserError as error:  # Not a table of these images: the caller's note names it.
            if name.endswith("dataset.json"):
                choice.inventory.note(str(error))
            continue
        roles = _roles(table, choice).keys() - ({"caption"} if has_captions else set())
        if not (table.is_nvidia or (roles and any(table.names_image(n) for n, _ in table.first))):
            continue
        try:
            table.rows = list(table.rows)
        except UserError as error:
            choice.inventory.note(str(error))
            continue
        tables[name] = table
        find = _ImageFinder(tree, name, splits)
        images = {find(written) for written, _ in table.rows} & splits.keys()
        for role in roles:
            rivals[role].append((name, images))
    for role, claims in rivals.items():
        described = set().union(*(images for _, images in claims))
        touched = {split for image, split in splits.items() if image in described}
        around = [image for image, split in splits.items() if split in touched]
        # A list of a few odd images must not displace the class folders.
        if 2 * len(described) < len(around) and len(set(map(folder_of, around))) > 1:
            tables = {name: tables[name] for name in tables if name not in dict(claims)}
        for (first, ours), (second, theirs) in itertools.combinations(claims, 2):
            if ours & theirs:
                choice.inventory.note(
                    f"{first} and {second} both give a {role} to the same images, so neither is "
                    "read. Choose one with --source.table."
                )
                tables = {name: tables[name] for name in tables if name not in (first, second)}
    return tables


def _roles(table: Table, choice: SplitChoice) -> dict[str, str]:
    """The table's own name for its "caption" column and its "label" column, where it has them."""
    captions = ", ".join(records.caption_columns(table.columns, choice.options))
    usual = {"caption": captions, "label": records.label_column(table.columns, choice.options)}
    return {role: name for role, name in usual.items() if name} | _guess_columns(table, choice)


def _guess_columns(table: Table, choice: SplitChoice) -> dict[str, str]:
    """The columns that hold "caption" and "label" under other names than the usual ones."""
    options, guesses = choice.options, {}
    label = options.label_column or records.label_column(table.columns, options)
    free = [name for name in table.columns if name not in (table.file_column, label)]
    free = [name for name in free if not _RESULTS.search(name)]

    def words(column: str) -> float:
        values = (row.get(column) for _, row in table.first)
        texts = [v for value in values for v in (value if isinstance(value, list) else [value])]
        counts = [len(text.split()) for text in texts if isinstance(text, str)]
        return sum(counts) / len(counts) if counts else 0

    named = [name for name in free if {"label", "class"} & {*records.plain(name).split("_")}]
    if not label and named:
        guesses["label"] = max(named, key=words)  # class_name rather than class_index
    if not options.caption_column and not records.caption_columns(table.columns, options):
        texts = [name for name in free if name not in named and words(name)]
        spaced = {name: name.lower().replace("_", " ") for name in texts}
        hinted = [
            name for hint in _CAPTION_HINTS for name in texts if re.search(hint, spaced[name])
        ]
        sentences = [name for name in texts if words(name) >= min(len(texts) + 1, 3)]
        if hinted or len(sentences) == 1:
            guesses["caption"] = (hinted or sentences)[0]
    return guesses
