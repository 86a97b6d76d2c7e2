"""One pass over a source, for evaluation."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gencore.console import say, warn
from gencore.data.loader.bad_samples import Skip, SkipStreak, Tally, Warnings
from gencore.data.loader.collate import Batch, Chunk, fetch, read_shard, to_device
from gencore.data.loader.one_pass import Pass, Record
from gencore.data.loader.preflight import probe
from gencore.data.loader.workers import Read, Workers
from gencore.data.order import shuffled, spread, visit
from gencore.data.source import Filter, IndexedSource, Sample, Source, StreamSource, Transform
from gencore.errors import UserError
from gencore.processes.world import World

__all__ = ["scan"]


def scan(
    source: Source,
    transform: Transform,
    world: World | None = None,
    *,
    batch_size: int,
    workers: int = 0,
    keep: Filter | None = None,
    limit: int | None = None,
    seed: int = 0,
    among: np.ndarray | None = None,
) -> Iterator[Batch]:
    """This rank's share of the usable samples, each once, on its device and with a "key" added.

    Ranks may get different numbers of batches, or none. `limit` counts over all ranks.
    `among` flags the samples of an indexed source that may be taken.
    """
    world = world or World()
    if limit is not None and limit < 1:
        raise UserError(f"The number of samples is limited to {limit}. Use 1 or more.")
    one_pass = Pass(transform, keep, batch_size, seed)
    probe(source, transform, keep)
    tally = Tally()
    if isinstance(source, StreamSource):
        read = _StreamScan(source, one_pass, limit, world.rank, world.size).read
    else:
        assert isinstance(source, IndexedSource)
        indices = _subset(source, among, keep, limit, tally if world.is_main else Tally())
        read = _IndexedScan(source, one_pass, np.array_split(indices, world.size)[world.rank]).read
    return _filled(_batches(source.name, read, workers, world, tally), batch_size)


def draw_samples(source: Source, count: int, seed: int) -> Iterator[Sample]:
    """At most `count` samples in an order that the seed decides; of a stream, early ones."""
    if isinstance(source, StreamSource):
        shards = shuffled(len(source.shards), seed, np.arange(min(len(source.shards), count)))
        records = (record for shard in shards for _, record in read_shard(source, shard, None))
        first = [r for r in itertools.islice(records, count) if isinstance(r, Sample)]
        yield from (first[index] for index in np.random.default_rng(seed).permutation(len(first)))
        return
    assert isinstance(source, IndexedSource)
    for index in shuffled(len(source), seed, np.arange(min(len(source), count))).tolist():
        if isinstance(record := fetch(source, index), Skip):
            warn(f"skipped {record.key}: {record.reason}.")
        else:
            yield record


def _filled(batches: Iterator[Batch], size: int) -> Iterator[Batch]:
    """Closes the gaps that skipped samples leave, so that only the last batch is short."""
    held: Batch = {}
    for batch in batches:
        held = {name: _joined(held[name], batch[name]) for name in batch} if held else batch
        if len(held["key"]) >= size:
            yield {name: values[:size] for name, values in held.items()}
            rest = {name: values[size:] for name, values in held.items()}
            held = rest if rest["key"] else {}
    if held:
        yield held


def _joined(first: Any, second: Any) -> Any:
    return torch.cat([first, second]) if torch.is_tensor(first) else [*first, *second]


def _batches(name: str, read: Read, workers: int, world: World, tally: Tally) -> Iterator[Batch]:
    warnings, streak = Warnings(), SkipStreak(name)
    warnings.name(tally.examples)
    with closing(Workers(read, workers, world.device)) as chunks:
        for chunk in chunks:
            tally.merge(chunk.tally)
            warnings.name(chunk.tally.examples)
            streak.add_broken_shards(chunk.tally)
            if chunk.batch:
                yield to_device(chunk.batch, world.device)
    if losses := tally.losses():
        who = f"Rank {world.rank} read" if world.size > 1 else "Read"
        say(f"{who} {tally.usable:,} samples of {name}: {losses}.", every_rank=True)


def _subset(
    source: IndexedSource,
    among: np.ndarray | None,
    keep: Filter | None,
    limit: int | None,
    tally: Tally,
) -> np.ndarray:
    allowed = np.arange(len(source)) if among is None else np.flatnonzero(among)
    if limit is None or limit >= len(allowed):
        return allowed
    if keep is None:
        return allowed[spread(len(allowed), limit)]
    chosen: list[int] = []
    for index in (int(allowed[place]) for place in visit(len(allowed))):
        if isinstance(skip := fetch(source, index, keep), Skip):
            tally.add(skip)
            continue
        chosen.append(index)
        if len(chosen) == limit:
            break
    return np.sort(np.array(chosen, np.int64))


@dataclass
class _IndexedScan:
    source: IndexedSource
    one_pass: Pass
    indices: np.ndarray

    def read(self, worker: int, workers: int) -> Iterator[Chunk]:
        size = self.one_pass.batch_size
        for start in range(worker * size, len(self.indices), workers * size):
            yield from self.one_pass.over_indices(self.source, self.indices[start : start + size])


@dataclass
class _StreamScan:
    source: StreamSource
    one_pass: Pass
    limit: int | None
    rank: int
    ranks: int

    def read(self, worker: int, workers: int) -> Iterator[Chunk]:
        if self.limit is None:
            return self.one_pass.over_records(self._share(worker, workers))
        reader, readers = worker * self.ranks + self.rank, workers * self.ranks
        records = itertools.islice(self._beginning(self.limit), reader, None, readers)
        return self.one_pass.over_records(records)

    def _share(self, worker: int, workers: int) -> Iterator[Record]:
        """Whole shards where there are enough; a rank's share never depends on its workers."""
        count = len(self.source.shards)
        shares = len(range(self.rank % count, max(self.ranks, count), count))
        for shard in range(self.rank % count, count, self.ranks)[worker::workers]:
            records = read_shard(self.source, shard, self.one_pass.keep, self.rank // count, shares)
            yield from ((shard, number, sample) for number, sample in records)

    def _beginning(self, limit: int) -> Iterator[Record]:
        """Every reader passes over the same records, so the subset is the same for any number."""
        for shard in visit(len(self.source.shards)):
            for number, sample in read_shard(self.source, shard, self.one_pass.keep):
                yield shard, number, sample
                limit -= not isinstance(sample, Skip)
                if not limit:
                    return
