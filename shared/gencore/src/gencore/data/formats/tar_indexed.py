"""Local WebDataset shards, indexed once and then read at random."""

import os
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from gencore.console import say
from gencore.data.formats import records
from gencore.data.formats.class_folders import folder_of
from gencore.data.formats.file_lists import PackedStrings, digest, file_digest, is_image, list_names
from gencore.data.formats.file_trees import Archive
from gencore.data.formats.image_folder import open_images
from gencore.data.formats.metadata_tables import METADATA_NAMES
from gencore.data.formats.splits import SplitChoice, splits_among
from gencore.data.formats.tar_headers import file_places
from gencore.data.formats.tar_keys import keys_and_fields
from gencore.data.source import BadSample, IndexedSource, Sample
from gencore.errors import UserError

_MEMBER = np.dtype([("offset", np.int64), ("size", np.uint32), ("suffix", np.uint32)])
_PROBES = 64

Places = dict[str, tuple[int, int]]
"""The offset and size of files, by their name or by their field."""


def open_tars(
    paths: Sequence[Path], choice: SplitChoice, classes: Sequence[str], labels: Sequence[int]
) -> IndexedSource:
    """`labels` are the shards' own, should their samples have neither labels nor captions."""
    if (size := sum(path.stat().st_size for path in paths)) > 2 << 30:
        say(f"Indexing {size / (1 << 30):.0f} GiB of shards.")
    listings: Iterable[tuple[Places, str | None]] = map(_list_files, paths)
    if len(paths) == 1 and choice.options.reader > 1 and not classes:
        [(files, damage)] = listings = list(listings)
        if not damage and _is_packed_folder(files):
            return open_images(Archive(paths[0], files), list(files), choice)
    return TarShards(paths, listings, choice, classes, labels)


def _list_files(path: Path) -> tuple[Places, str | None]:
    """A tar's files, and what is wrong with it, if anything."""
    files: Places = {}
    try:
        with path.open("rb") as file:
            for name, offset, length in file_places(file):
                files[name] = offset, length
    except (tarfile.TarError, ValueError) as error:
        return files, str(error)
    return files, None


def _is_packed_folder(files: Places) -> bool:
    """Whether a tar has splits, a table, or nothing but images in several folders."""
    images = list(filter(is_image, files))
    tables = (
        name.rpartition("/")[2].lower() in (*METADATA_NAMES, "dataset.json") for name in files
    )
    is_bare = 2 * len(images) > len(files) and len(set(map(folder_of, images)) - {""}) > 1
    return bool(images) and (is_bare or any(tables) or len(splits_among(images)) > 1)


class TarShards(IndexedSource):
    kind = "WebDataset shards"

    def __init__(
        self,
        paths: Sequence[Path],
        listings: Iterable[tuple[Places, str | None]],
        choice: SplitChoice,
        classes: Sequence[str],
        labels: Sequence[int],
    ) -> None:
        self._paths, self._options = list(paths), choice.options
        suffixes: dict[str, int] = {}
        members, counts, keyless, folders = [], [], list[str](), set[str]()

        def keys() -> Iterator[str]:
            for path, (files, damage) in zip(paths, listings, strict=True):
                samples = _samples(path, files, damage, choice)
                keyless.extend(f"{path.name}/{n}" for n in files if "." not in n.rpartition("/")[2])
                folders.update(f"{folder_of(key)}/" for key in samples)
                rows = [
                    (offset, min(size, 0xFFFFFFFF), suffixes.setdefault(suffix, len(suffixes)))
                    for places in samples.values()
                    for suffix, (offset, size) in places.items()
                ]
                members.append(np.array(rows, _MEMBER))
                counts.append(np.array([len(places) for places in samples.values()], np.int64))
                yield from samples

        self._keys = PackedStrings(keys())
        if len(splits := splits_among(folders)) > 1 and choice.options.reader > 1:
            raise UserError(
                f"The tars of {choice.name} hold folders of several splits: {list_names(splits)}. "
                "Give one tar, or unpack them."
            )
        choice.inventory.note_unread(keyless)
        self._suffixes = list(suffixes)
        self._members = np.concatenate(members)
        self._first_member = np.concatenate([[0], *counts]).cumsum()
        self._shard_ends = np.cumsum([len(shard) for shard in counts])
        self.fingerprint = digest([*map(file_digest, paths), *map(np.ndarray.tobytes, members)])
        self._labels: list[int] = []
        self.fields = self._find_fields(choice)
        if records.label_by_shard(self, classes, choice):
            self._labels = list(labels)
            self.fingerprint = digest([self.fingerprint, self._labels])

    def _find_fields(self, choice: SplitChoice) -> frozenset[str]:
        """Reads a spread of samples, and the first one that has each kind of member."""
        _, firsts = np.unique(self._members["suffix"], return_index=True)
        owners = np.searchsorted(self._first_member, firsts[:_PROBES], side="right") - 1
        fields: set[str] = set()
        for index in sorted({*owners.tolist(), *range(0, len(self), len(self) // _PROBES + 1)}):
            try:
                sample = self[index]
            except BadSample as error:
                self.unreadable = f"{self.key(index)}: {error}"
                continue
            fields |= records.survey(sample, choice)
            if index == 0:
                records.note_packed_folder(sample, self._keys[0], choice)
        return frozenset(fields | {"tar"} & {*self._suffixes})

    def __len__(self) -> int:
        return len(self._keys)

    def _shard(self, index: int) -> int:
        return int(np.searchsorted(self._shard_ends, index, side="right"))

    def key(self, index: int) -> str:
        return f"{self._paths[self._shard(index)].name}/{self._keys[index]}"

    def __getitem__(self, index: int) -> Sample:
        places = self._members[self._first_member[index] : self._first_member[index + 1]]
        members, shard = {}, self._shard(index)
        try:
            # Opened for each sample, so that no offset or descriptor is shared between processes.
            with open(self._paths[shard], "rb", buffering=0) as file:
                for offset, size, number in places.tolist():
                    suffix = self._suffixes[number]
                    if size > records.MAX_MEMBER_BYTES:
                        raise records.too_large(f"its member {suffix}")
                    members[suffix] = os.pread(file.fileno(), size, offset)
                    if len(members[suffix]) < size:
                        raise BadSample("its shard has shrunk since it was opened")
        except OSError as error:
            raise BadSample(f"its shard cannot be read: {error.strerror}") from error
        sample = records.sample_from_members(self.key(index), members, self._options)
        sample.label = self._labels[shard] if self._labels else sample.label
        return sample

    def files(self, indices: Iterable[int] | None = None) -> Iterable[Path]:
        shards = (
            range(len(self._paths)) if indices is None else sorted(set(map(self._shard, indices)))
        )
        return [self._paths[shard] for shard in shards]


def _samples(
    path: Path, files: Places, damage: str | None, choice: SplitChoice
) -> dict[str, Places]:
    samples: dict[str, Places] = {}
    size, last = path.stat().st_size, None
    pairs = keys_and_fields(list(files), choice.options)
    for (key, field), (offset, length) in zip(pairs, files.values(), strict=True):
        if field and offset + length > size:
            samples.pop(key, None)
            damage, last = "it is cut short", None
        elif field:
            samples.setdefault(last := key, {})[field] = offset, length
    if damage:
        # The cut may have fallen between two members of the last sample.
        if last is not None and len(samples[last]) < max(map(len, samples.values())):
            del samples[last]
        choice.inventory.note(
            f"{path.name} is damaged: {damage}. Keeping its {len(samples):,} whole samples."
        )
    return samples
