"""Endless batches from shards that can only be read from their start.

Each reader (one worker of one rank) takes its shards a few at a time and passes them through a
shuffle buffer, which it empties before the next few. So its state is three numbers, and a resume
reads only the current shards again, without decoding what it passes over.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gencore.console import warn
from gencore.data.loader.bad_samples import Skip, SkipStreak, Tally
from gencore.data.loader.collate import Chunk, Row, collate
from gencore.data.loader.records import Reader, Record, records
from gencore.data.order import derive, shuffled
from gencore.processes.world import World

OPEN_SHARDS = 2
BUFFER_SAMPLES = 1000


class Cursor(NamedTuple):
    epoch: int
    slot: int
    """The place of the first open shard in the epoch's shuffled list."""
    taken: int
    """Records already taken from the open shards."""


@dataclass
class StreamFeed(Reader):
    """One rank's share of each step. Its workers supply the steps in turn."""

    rank: int
    ranks: int
    workers: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._readers, self._shards = self.ranks * self.workers, self.source.unit_count()
        self._deal_from(0, 0)

    def _deal_from(self, epoch: int, slot: int) -> None:
        slot = 0 if self._shards < self._readers else slot
        readers = range(self.rank, self._readers, self.ranks)
        self._cursors = [Cursor(epoch, slot + reader % self._shards, 0) for reader in readers]
        self._turn = 0

    def read(self, worker: int, workers: int) -> Iterator[Chunk]:
        # A loader always asks its first worker first, also when the turn was another's.
        worker = (worker + self._turn) % workers
        reader, streak = worker * self.ranks + self.rank, SkipStreak(self.source.name)
        rows, tally = list[Row](), Tally()
        for cursor, record in self._records(reader, self._cursors[worker]):
            row = self.row(record, derive(self.seed, "sample", cursor.epoch, *record[:2]))
            if isinstance(row, Skip):
                tally.add(row)
                streak.add(row)
                continue
            streak.end()
            rows.append(row)
            if len(rows) == self.batch_size:
                tally.usable = len(rows)
                yield Chunk(collate(rows), tally, cursor)
                rows, tally = [], Tally()

    def _records(self, reader: int, cursor: Cursor) -> Iterator[tuple[Cursor, Record]]:
        epoch, slot, passed = cursor
        while True:
            slots = range(slot, self._shards, self._readers)[:OPEN_SHARDS]
            order = shuffled(self._shards, derive(self.seed, epoch), np.array(slots)).tolist()
            shards = [self._shard(reader, epoch, shard) for shard in order]
            in_turn = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*shards)))
            rng = np.random.default_rng(derive(self.seed, "buffer", epoch, slot, reader))
            for taken, record in enumerate(_shuffle(in_turn, rng), start=1):
                if taken > passed:
                    yield Cursor(epoch, slot, taken), record
            slot, passed = slot + OPEN_SHARDS * self._readers, 0
            if slot >= self._shards:
                epoch, slot = epoch + 1, reader % self._shards

    def _shard(self, reader: int, epoch: int, shard: int) -> Iterator[Record]:
        # With fewer shards than readers, those on one shard split its samples. The shares rotate,
        # so that no reader is left with an empty one for ever.
        shares = len(range(reader % self._shards, max(self._readers, self._shards), self._shards))
        turn = derive(self.seed, "share", epoch, shard)
        share = (reader // self._shards + turn) % shares
        return records(self.source, [shard], self.keep, share, shares)

    def advance(self, cursor: Cursor) -> None:
        self._cursors[self._turn] = cursor
        self._turn = (self._turn + 1) % self.workers

    def state(self, world: World) -> dict[str, Any]:
        cursors = world.gather([list(cursor) for cursor in self._cursors])
        return {"cursors": cursors, "turn": self._turn}

    def restore(self, state: dict[str, Any]) -> None:
        saved = [[Cursor(*cursor) for cursor in rank] for rank in state["cursors"]]
        if (len(saved), len(saved[0])) == (self.ranks, self.workers):
            self._cursors, self._turn = saved[self.rank], state["turn"]
            return
        epoch, slot, _ = min(itertools.chain(*saved))
        self._deal_from(epoch, slot)
        warn(
            f"the stream had {len(saved)} × {len(saved[0])} readers (processes × workers) and now "
            f"has {self.ranks} × {self.workers}. It goes on from shard "
            f"{1 if self._shards < self._readers else slot + 1:,} of {self._shards:,} in epoch "
            f"{epoch + 1}: samples already taken from there on are repeated, and none is lost."
        )


def _shuffle(found: Iterable[Record], rng: np.random.Generator) -> Iterator[Record]:
    buffer: list[Record] = []
    for record in found:
        if isinstance(record.sample, Skip):
            yield record
        elif len(buffer) < BUFFER_SAMPLES:
            buffer.append(record)
        else:
            place = int(rng.random() * BUFFER_SAMPLES)
            yield buffer[place]
            buffer[place] = record
    for place in rng.permutation(len(buffer)).tolist():
        yield buffer[place]
