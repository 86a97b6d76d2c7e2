"""Cutting a source into parts that do not depend on the number of ranks, and reading them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gencore.data.loader.bad_samples import Tally
from gencore.data.loader.collate import Chunk, read_shard
from gencore.data.loader.one_pass import Pass
from gencore.data.source import IndexedSource, Source, StreamSource

# Part of the stored format: an unfinished folder can only be resumed with the same parts.
_PARTS_WANTED, _SMALLEST_PART, _LARGEST_PART = 64, 256, 32_768


@dataclass
class PartReader:
    """Each worker reads whole parts, so a part's batches never depend on the number of workers.

    A chunk's cursor is its part, and whether that part has ended.
    """

    source: Source
    one_pass: Pass
    parts: list[int]

    def read(self, worker: int, workers: int) -> Iterator[Chunk]:
        for part in self.parts[worker::workers]:
            for chunk in self._chunks(part):
                yield Chunk(chunk.batch, chunk.tally, (part, False))
            yield Chunk({}, Tally(), (part, True))

    def _chunks(self, part: int) -> Iterator[Chunk]:
        if isinstance(self.source, IndexedSource):
            indices = np.array(range_of(self.source, part))
            return self.one_pass.over_indices(self.source, indices)
        assert isinstance(self.source, StreamSource)
        records = read_shard(self.source, part, self.one_pass.keep)
        return self.one_pass.over_records((part, number, sample) for number, sample in records)


def _part_size(source: IndexedSource) -> int:
    return min(max(-(-len(source) // _PARTS_WANTED), _SMALLEST_PART), _LARGEST_PART)


def range_of(source: IndexedSource, part: int) -> range:
    size = _part_size(source)
    return range(len(source))[part * size : (part + 1) * size]


def part_count(source: Source) -> int:
    if isinstance(source, IndexedSource):
        return -(-len(source) // _part_size(source))
    assert isinstance(source, StreamSource)
    return len(source.shards)
