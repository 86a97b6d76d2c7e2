"""Local WebDataset shards, indexed once and then read at random."""

import os
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from webdataset.tariterators import base_plus_ext

from gencore.console import say, warn
from gencore.data.formats import records
from gencore.data.formats.file_lists import PackedStrings, digest, file_digest
from gencore.data.formats.tar_headers import file_places, too_large, warn_if_archive
from gencore.data.source import BadSample, IndexedSource, Sample
from gencore.settings.data_options import DataOptions

_MEMBER = np.dtype([("offset", np.int64), ("size", np.uint32), ("suffix", np.uint32)])
_PROBES = 64

Places = dict[str, tuple[int, int]]
"""The offset and size of a sample's members, by suffix."""


def _index_shard(path: Path) -> dict[str, Places]:
    samples: dict[str, Places] = {}
    size, key = path.stat().st_size, None
    try:
        with path.open("rb") as file:
            for name, offset, length in file_places(file):
                prefix, suffix = base_plus_ext(name)
                if prefix is None:
                    continue
                key = prefix
                if offset + length > size:
                    samples.pop(key, None)
                    raise tarfile.ReadError("it is cut short")
                samples.setdefault(key, {})[suffix.lower()] = offset, length
    except (tarfile.TarError, ValueError) as error:
        # The cut may have fallen between two members of the last sample.
        if key in samples and len(samples[key]) < max(map(len, samples.values())):
            del samples[key]
        warn(f"{path} is damaged: {error}. Keeping its {len(samples):,} whole samples.")
    return samples


class TarShards(IndexedSource):
    kind = "WebDataset shards"

    def __init__(self, paths: Sequence[Path], options: DataOptions) -> None:
        self._paths, self._options = list(paths), options
        if (size := sum(path.stat().st_size for path in paths)) > 2 << 30:
            say(f"Indexing {size / (1 << 30):.0f} GiB of shards.")
        suffixes: dict[str, int] = {}
        members, counts = [], []

        def keys() -> Iterator[str]:
            for path in paths:
                samples = _index_shard(path)
                rows = [
                    (offset, min(size, 0xFFFFFFFF), suffixes.setdefault(suffix, len(suffixes)))
                    for places in samples.values()
                    for suffix, (offset, size) in places.items()
                ]
                members.append(np.array(rows, _MEMBER))
                counts.append(np.array([len(places) for places in samples.values()], np.int64))
                yield from samples

        self._keys = PackedStrings(keys())
        self._suffixes = list(suffixes)
        self._members = np.concatenate(members)
        self._first_member = np.concatenate([[0], *counts]).cumsum()
        self._shard_ends = np.cumsum([len(shard) for shard in counts])
        self.fingerprint = digest([*map(file_digest, paths), *map(np.ndarray.tobytes, members)])
        self.fields = self._find_fields()

    def _find_fields(self) -> frozenset[str]:
        """Reads a spread of samples, and the first one that has each kind of member."""
        _, firsts = np.unique(self._members["suffix"], return_index=True)
        owners = np.searchsorted(self._first_member, firsts[:_PROBES], side="right") - 1
        fields: set[str] = set()
        for index in {*owners.tolist(), *range(0, len(self), len(self) // _PROBES + 1)}:
            try:
                sample = self[index]
            except BadSample as error:
                self.unreadable = f"{self.key(index)}: {error}"
                continue
            fields |= records.fields_of(sample)
            if index == 0:
                warn_if_archive(sample, self._keys[0])
        return frozenset(fields)

    def __len__(self) -> int:
        return len(self._keys)

    def _path(self, index: int) -> Path:
        return self._paths[np.searchsorted(self._shard_ends, index, side="right")]

    def key(self, index: int) -> str:
        return f"{self._path(index).name}/{self._keys[index]}"

    def __getitem__(self, index: int) -> Sample:
        places = self._members[self._first_member[index] : self._first_member[index + 1]]
        members = {}
        try:
            # Opened for each sample, so that no offset or descriptor is shared between processes.
            with open(self._path(index), "rb", buffering=0) as file:
                for offset, size, number in places.tolist():
                    suffix = self._suffixes[number]
                    if size > records.MAX_MEMBER_BYTES:
                        raise too_large(suffix)
                    members[suffix] = os.pread(file.fileno(), size, offset)
                    if len(members[suffix]) < size:
                        raise BadSample("its shard has shrunk since it was opened")
        except OSError as error:
            raise BadSample(f"its shard cannot be read: {error.strerror}") from error
        return records.sample_from_members(self.key(index), members, self._options)
