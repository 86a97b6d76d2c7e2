"""Opening a list of tars or parquet files: one split of one configuration, indexed or streamed."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from gencore.data.formats.arrow_tables import list_rows
from gencore.data.formats.class_folders import shard_classes
from gencore.data.formats.file_lists import file_of, folder_of, list_names
from gencore.data.formats.splits import SplitChoice, locate_splits, split_in_name
from gencore.data.formats.tar_indexed import open_tars
from gencore.data.formats.tar_streamed import TarStreams
from gencore.data.source import Source
from gencore.errors import UserError

TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# Past these, indexing would hold up the first start by minutes, so local shards are streamed.
MAX_INDEXED_SHARDS = 4096
MAX_INDEXED_BYTES = 32 << 30
_NUMBERED = re.compile(r"(?P<before>.*?)(?P<number>\d{2,9})(?P<after>(-of-\d+)?(\.[a-z]\w*)+)")


def choose_shards(
    names: Sequence[str], choice: SplitChoice, only: str = "", *, typed: bool = False
) -> tuple[str | None, list[str]]:
    """One split of the shards with these relative `names`. A `typed` pattern may mix datasets."""
    places = locate_splits(map(folder_of, names), map(folder_of, names))
    splits = {n: places[folder_of(n)].split or split_in_name(file_of(n), shard=True) for n in names}
    split, chosen = choice.divide(splits, only)

    def configuration(name: str) -> str:
        """What stands before the split: en/ in en/train-0.parquet, or en- in en-train.parquet."""
        if top := places[folder_of(name)].top:
            return folder_of(top)
        before = f"/{file_of(name).lower()}".partition(str(splits[name]))[0]
        return folder_of(name) + re.sub(r"\d", "", before).rstrip("/")

    if split and not typed:
        require_one_configuration({configuration(name) for name in chosen if splits[name]}, choice)
    folders = {folder_of(name) or "." for name in chosen}
    if len(folders) > 1 and not typed:
        choice.inventory.note_files("Folders whose shards are read as one dataset", folders)
    if not typed:
        choice.inventory.lose_shards(_gaps(chosen, names), "missing from the numbering")
    return split, chosen


def _gaps(chosen: Iterable[str], names: Iterable[str]) -> list[str]:
    """What 00-of-04 promises, or what lies between padded numbers and is not in another split."""
    series: dict[tuple[str, int, str], set[int]] = defaultdict(set)
    for match in filter(None, map(_NUMBERED.fullmatch, chosen)):
        series[match["before"], len(match["number"]), match["after"]].add(int(match["number"]))
    present, missing = set(map(file_of, names)), []
    for (before, digits, after), numbers in series.items():
        first, last = min(numbers), max(numbers)
        if total := re.match(r"-of-(\d{1,6})\b", after):
            first = int(last == int(total[1]))  # some count from 1
            last = first + int(total[1]) - 1
        elif len(str(first)) == digits or last - first >= 2 * len(numbers):  # years, or offsets
            continue
        wanted = (
            f"{before}{n:0{digits}d}{after}" for n in range(first, last + 1) if n not in numbers
        )
        missing += [name for name in wanted if total or file_of(name) not in present]
    return missing


def require_one_configuration(names: set[str], choice: SplitChoice) -> None:
    if len(names) > 1:
        shown = {name.strip("/_-") or "." for name in names}
        raise UserError(
            f"{choice.name} holds several datasets or configurations: {list_names(shown)}. Give "
            "the folder of one, or a pattern such as 'FOLDER/*/train*' to read them together."
        )


def open_shards(paths: Sequence[str], related: Sequence[str], choice: SplitChoice) -> Source:
    """`related` are the files of all splits, which share their classes."""
    if not paths[0].lower().endswith(TARS):
        return list_rows("parquet", paths, related, choice)
    classes, labels = shard_classes(paths, related)
    # A stream of one tar for each class would give batches of one or two classes.
    if can_be_indexed(paths, choice, any_size=bool(classes)):
        return open_tars(paths, choice, classes, labels)
    return TarStreams(paths, choice, classes, labels)


def can_be_indexed(tars: Sequence[str], choice: SplitChoice, any_size: bool = False) -> bool:
    size = sum(choice.inventory.watch(path)[0] for path in tars)
    is_small = len(tars) <= MAX_INDEXED_SHARDS and size <= MAX_INDEXED_BYTES
    return (is_small or any_size) and not any(map(_is_compressed, tars))


def _is_compressed(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(6).startswith((b"\x1f\x8b", b"BZh9", b"\xfd7zXZ"))
