"""Recognising the splits of a data set, and choosing one."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gencore.data.formats.file_lists import list_names
from gencore.errors import UserError
from gencore.settings.data_options import DataOptions

_TRAIN = ("train", "training")
_HELD_OUT = ("validation", "valid", "val", "dev", "eval", "test", "testing")  # In order of choice.
_WORD = "|".join(_TRAIN + _HELD_OUT)
_WHOLE = re.compile(rf"({_WORD})[-_]?\d*", re.IGNORECASE)
_INSIDE = re.compile(rf"(?<![a-z])({_WORD})(?![a-z])")


def _word(split: str) -> str | None:
    match = _WHOLE.fullmatch(split)
    return match[1].lower() if match else None


def split_folders(names: Sequence[str]) -> list[str]:
    """Those folders that are splits. None are, if "train" is just a class next to "truck"."""
    splits = [name for name in names if _word(name)]
    others = len(names) - len(splits)
    return splits if not others or len(splits) >= max(2, others) else []


@dataclass(frozen=True)
class SplitChoice:
    """What the user and the trainer asked to open."""

    name: str
    options: DataOptions
    held_out: bool

    def choose(self, splits: Collection[str]) -> str:
        """The split named in the options, else the usual one for the purpose."""
        if wanted := self.options.split:
            if wanted in splits:
                return wanted
            if len(close := [name for name in splits if _word(name) == wanted.lower()]) == 1:
                return close[0]
            raise UserError(
                f"{self.name} has no split {wanted!r}. "
                f"Set --source.split to one of: {list_names(splits)}."
            )
        for word in _HELD_OUT + _TRAIN if self.held_out else _TRAIN:
            if matches := [name for name in splits if _word(name) == word]:
                return max(matches)  # train2017 rather than train2014
        if len(splits) == 1:
            return next(iter(splits))
        raise UserError(
            f"It is not clear which split of {self.name} to read. "
            f"Set --source.split to one of: {list_names(splits)}."
        )

    def choose_files(self, names: Sequence[str]) -> tuple[str | None, list[int]]:
        """A split and the positions of its files, for names like train-00000-of-00002.parquet."""
        groups: dict[str, list[int]] = {}
        for position, name in enumerate(names):
            match = _INSIDE.search(name.lower())
            # Hugging Face's naming allows any split, such as unsupervised-00000-of-00001.
            match = match or re.search(r"([^/]+)-\d{5}-of-\d{5}", name)
            if match is None:
                return None, list(range(len(names)))
            groups.setdefault(match[1], []).append(position)
        if not any(map(_word, groups)):
            return None, list(range(len(names)))
        split = self.choose(groups)
        return split, groups[split]
