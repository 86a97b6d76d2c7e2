"""Telling the user what a source holds, before any work is done on it."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from typing import TypeVar

from gencore.console import is_heard, say
from gencore.data.formats.file_lists import extension, is_image, list_names
from gencore.data.loader.records import records
from gencore.data.look import look_of
from gencore.data.order import visit
from gencore.data.source import IndexedSource, Sample, Source
from gencore.secrets import shown_address

_FEWEST_SAMPLES, _MOST_SAMPLES, _SECONDS = 64, 1000, 2.0
_READ = ("txt", "caption", "json", "cls")

S = TypeVar("S", bound=Source)


def announce(source: S) -> S:
    """Print the summary and the notes. `open_source` does so itself, unless it is `quiet`."""
    if source.inventory is not None and is_heard():
        # The listing takes a pair's condition for a file or a column that is not read.
        notes = [n for n in all_notes(source) if not any(c in n for c in source.partner_columns)]
        say("\n".join([*summary_lines(source), *(f"note: {note}" for note in notes)]))
    return source


def all_notes(source: Source) -> list[str]:
    """The inventory's notes, and those from a look at some of the samples."""
    found, deadline = SampleNotes(source), time.monotonic() + _SECONDS
    whole, is_indexed = source.unchecked(), isinstance(source, IndexedSource)
    units = visit(whole.unit_count() * ("image" in whole.fields)) if is_indexed else [0]
    with closing(records(whole, units)) as some:
        for count, (_, _, sample) in enumerate(some):
            if count >= (_FEWEST_SAMPLES if time.monotonic() > deadline else _MOST_SAMPLES):
                return found.notes(saw_all=False)
            if isinstance(sample, Sample):
                found.add(sample)
    return found.notes(saw_all=is_indexed or source.unit_count() < 2)


def summary_lines(source: Source) -> Iterator[str]:
    inventory = source.inventory
    assert inventory is not None
    count, size = source.unit_count(), f"{source.unit_count():,} shard(s)"
    if isinstance(source, IndexedSource):
        size = f"{count:,} {'image' if 'image' in source.fields else 'sample'}{'s' * (count != 1)}"
    if (whole := source.unchecked().unit_count()) != count:
        size += f" of {whole:,}"
    origin = f" of {shown_address(source.origin)}" if hasattr(source, "origin") else ""
    yield f"Data: {source.name} ({source.kind}{origin}), {size}"
    others = [name for name in inventory.splits if name != source.split]
    yield f"  split: {source.split or 'none'}" + f" (not read: {list_names(others)})" * bool(others)
    classes = "none"
    if source.classes or inventory.classes_from or "label" in source.fields:
        classes = f"{len(source.classes) or inventory.class_count or 'numbered'}"
        classes += f", from {inventory.classes_from or 'the dataset'}"
    names = ", ".join(source.classes[:4]) + ", ..." * (len(source.classes) > 4)
    yield f"  classes: {classes}" + f": {names}" * bool(names)
    captions = inventory.captions_from or "the dataset" * ("caption" in source.fields)
    yield f"  captions: {f'from {captions}' if captions else 'none'}"
    if (look := look_of(source)).shapes:
        yield f"  pictures: {look}"


class SampleNotes:
    """The notes that only a look into samples can give, after those of the source's inventory."""

    def __init__(self, source: Source) -> None:
        assert source.inventory is not None
        self._inventory, self.count = source.inventory, 0
        self._is_shards = "shards" in source.kind
        self._captioned = "caption" in source.unchecked().fields
        self._found: dict[str, list[str]] = defaultdict(list)

    def add(self, sample: Sample) -> None:
        self.count += 1
        for finding in self._findings(sample):
            self._found[finding].append(sample.key)

    def _findings(self, sample: Sample) -> Iterator[str]:
        if self._captioned and sample.captions and not any(sample.captions):
            yield "Images whose caption is empty"
        if sample.label is None and isinstance((sample.metadata or {}).get("label"), str):
            yield "Samples whose label is a name, which only a table of all names can number"
        if self._is_shards and sample.load_image:
            if self._captioned and not sample.captions:
                yield "Images without a caption, skipped where one is needed"
            for name, raw in sample.members.items():
                if raw is not sample.encoded and is_image(f".{name}"):
                    yield f"Samples with another image or a mask, .{name}, which is not read"
                elif raw is not sample.encoded and extension(name) not in _READ:
                    yield f"Images with a .{name} beside them, which is not read"

    def notes(self, saw_all: bool) -> list[str]:
        among = "" if saw_all else f" of {self.count:,} looked at"
        return self._inventory.notes + [
            f"{finding} ({len(keys):,}{among}): {list_names(keys, 4)}."
            for finding, keys in sorted(self._found.items())
        ]
