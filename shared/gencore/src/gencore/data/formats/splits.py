"""Recognising the splits of a dataset, at any depth, and choosing one."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gencore.class_names import class_key
from gencore.data.formats.file_lists import folder_of, list_names
from gencore.data.inventory import Inventory
from gencore.errors import UserError
from gencore.settings.data_options import DataOptions

_TRAIN = ("train", "training")
_HELD_OUT = ("validation", "valid", "val", "dev", "eval", "test", "testing")  # In order of choice.
_UNLABELLED = ("unlabeled", "unlabelled", "extra")  # Splits only beside one of the above.
_WORD = "|".join(sorted(_TRAIN + _HELD_OUT, key=len, reverse=True))
_WHOLE = re.compile(rf"({_WORD})[-_]?\d*", re.IGNORECASE)
_INSIDE = re.compile(rf"(?<![a-z])({_WORD})(?![a-z])")
_IN_FOLDER = re.compile(rf"(?<![A-Za-z])((?i:{_WORD}))(?:(?i:set|data|images)|(?![a-z]))")


def split_word(split: str) -> str | None:
    """The word "train" for train, Train or train2017."""
    match = _WHOLE.fullmatch(split)
    return match[1].lower() if match else None


def split_in_name(name: str, *, shard: bool = False) -> str | None:
    """Hugging Face's shards may name any split, as in unsupervised-00000-of-00001.parquet."""
    match = _INSIDE.search(name.lower()) or (shard and re.search(r"([^/]+)-\d{5}-of-\d{5}", name))
    return match[1] if match else None


def may_be_split(name: str) -> str | None:
    """The word that hints at a split in a name such as seg_train or trainLabels.csv."""
    match = _IN_FOLDER.search(name)
    return match[1].lower() if match else None


def split_folders(names: Collection[str]) -> dict[str, tuple[str, str]]:
    """Those of sibling folders that are splits, each with its split and the rest of its name.

    "train" beside "truck" is a class, and "seg_train" is a split only beside one like "seg_test".
    """
    whole = {name: (name, "") for name in names if split_word(name)}
    marked = {
        name: (match[1].lower(), name.replace(match[0], "", 1).strip("_-. "))
        for name in names
        if name not in whole and (match := _IN_FOLDER.search(name))
    }
    whole |= {name: (name, "") for name in names if whole and name.lower() in _UNLABELLED}
    rests = Counter(rest.lower() for _, rest in set(marked.values()))
    if len(whole) > 1 or max(rests.values(), default=0) > 1:
        spelling = {split_word(name): name for name in sorted(whole)}
        tells_apart = bool(whole) or len(rests) > 1  # trainA and trainB, or train and train_masks
        return whole | {
            name: (spelling.get(word, word), rest * tells_apart)
            for name, (word, rest) in marked.items()
        }
    is_clear = len(names) == 1 or all(
        split_word(name) not in (*_TRAIN, "dev", "eval") for name in whole
    )
    return whole if is_clear else {}


class Place(NamedTuple):
    """What a folder's path says."""

    split: str | None = None
    top: str = ""
    """The split's own folder."""
    path: tuple[str, ...] = ()
    """The path without the split."""


def locate_splits(folders: Iterable[str], with_data: Iterable[str]) -> dict[str, Place]:
    """The place of each of `folders`, judged by those that hold data."""
    children = defaultdict(set)
    for folder in set(with_data) - {""}:
        parts = tuple(folder.split("/"))
        for depth, part in enumerate(parts):
            children[parts[:depth]].add(part)
    splits = {parent: split_folders(names) for parent, names in children.items()}

    def place(parts: tuple[str, ...]) -> Place:
        split, top, path = None, 0, []
        for depth, part in enumerate(parts):
            siblings = splits.get(parts[:depth], {})
            divides_again = len(siblings) > 1 and split_word(split or "") in _TRAIN
            if part in siblings and (split is None or divides_again):
                (split, rest), top = siblings[part], depth + 1
                path += [rest] if rest else []
            elif 0 < top == depth and children.get(parts[:depth]) == {parts[depth - 1]}:
                top += 1  # train/train, as unpacking an archive leaves it
            else:
                path.append(part)
        return Place(split, "/".join(parts[:top]), tuple(path))

    return {folder: place(tuple(filter(None, folder.split("/")))) for folder in set(folders)}


def splits_among(files: Iterable[str]) -> set[str]:
    folders = set(map(folder_of, files))
    return {place.split for place in locate_splits(folders, folders).values() if place.split}


def in_class_order(names: Iterable[str]) -> list[str]:
    """Numbers by their value, so that class 2 is the folder 2; then the others as text."""
    return sorted(
        names, key=lambda n: (0, int(n), n) if n.isdecimal() and len(n) < 19 else (1, 0, n)
    )


@dataclass(frozen=True)
class SplitChoice:
    """What the user and the trainer asked to open, and the inventory that the reader fills in."""

    name: str
    options: DataOptions
    held_out: bool
    inventory: Inventory = field(default_factory=Inventory)
    class_order: Callable[[Iterable[str]], list[str]] = in_class_order
    class_key: Callable[[str], str] = class_key
    special_columns: Collection[str] = ("split", "json")
    """Those of a parquet file that divide its rows, and that hold further columns."""

    def one_spelling(self, names: Iterable[str]) -> dict[str, str]:
        """For each name the first that is spelled like it, which its class is then called."""
        firsts: dict[str, str] = {}
        spelling = {name: firsts.setdefault(self.class_key(name), name) for name in names}
        others = [f"{name} as {first}" for name, first in spelling.items() if name != first]
        self.inventory.note_files("Other spellings of a class, which are read as it", others)
        return spelling

    def choose(self, splits: Collection[str]) -> str:
        """The split named in the options, else the usual one for the purpose."""
        self.inventory.splits = sorted(splits)
        if wanted := self.options.split:
            if wanted in splits:
                return wanted
            if len(close := [name for name in splits if split_word(name) == wanted.lower()]) == 1:
                return close[0]
            raise UserError(
                f"{self.name} has no split {wanted!r}. "
                f"Set --source.split to one of: {list_names(splits)}."
            )
        for word in _HELD_OUT + _TRAIN if self.held_out else _TRAIN:
            if matches := [name for name in splits if split_word(name) == word]:
                return max(matches)  # train2017 rather than train2014
        if len(splits) == 1:
            return next(iter(splits))
        raise UserError(
            f"It is not clear which split of {self.name} to read. "
            f"Set --source.split to one of: {list_names(splits)}."
        )

    def divide(
        self, splits: Mapping[str, str | None], only: str = ""
    ) -> tuple[str | None, list[str]]:
        """Choose among files, given each one's split. `only` is a folder that the user chose."""
        if only:
            splits = {name: split for name, split in splits.items() if name.startswith(f"{only}/")}
            return self.choose([next(filter(None, splits.values()), only)]), list(splits)
        loose = [name for name, split in splits.items() if split is None]
        names = set(filter(None, splits.values()))
        words = set(map(split_word, names))
        # A lone "train" among many other files is a class or a word, not a split.
        is_word = words <= {*_TRAIN} and 10 * len(loose) > len(splits)
        if is_word or (len(names) < 2 and not any(words)):
            return None, list(splits)
        if loose and words.isdisjoint(_TRAIN):
            self.inventory.note(
                f"The files outside {list_names(names)} are read as the split train."
            )
            return self.divide({name: split or "train" for name, split in splits.items()})
        chosen = self.choose(names)
        self.inventory.note_files("Files that are in no split, and are left out", loose)
        return chosen, [name for name, split in splits.items() if split == chosen]
