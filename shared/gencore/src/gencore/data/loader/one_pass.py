"""Reading a stretch of a source once, in order and without stand-ins. Rows carry their "key"."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from gencore.data.loader.bad_samples import BROKEN, Skip, Tally
from gencore.data.loader.collate import Chunk, Row, RowMaker, collate, fetch
from gencore.data.order import derive, random_words
from gencore.data.source import Filter, IndexedSource, Sample, Transform
from gencore.errors import UserError

_MOST_SKIPS_HELD = 1000

Record = tuple[int, int, Sample | Skip]
"""A shard's number, a record's number in it, and the record."""


@dataclass
class Pass:
    """A sample's randomness depends on the seed, its place in the source and its copy alone."""

    transform: Transform
    keep: Filter | None
    batch_size: int
    seed: int
    copies: int = 1

    def __post_init__(self) -> None:
        for name, value in (("The batch size", self.batch_size), ("copies", self.copies)):
            if value < 1:
                raise UserError(f"{name} is {value}. Use 1 or more.")

    def over_indices(self, source: IndexedSource, indices: np.ndarray) -> Iterator[Chunk]:
        maker = RowMaker(self.transform)
        copies = indices[:, None] * self.copies + np.arange(self.copies)
        words = random_words(derive(self.seed, "pass"), copies)  # (samples, copies)
        for start in range(0, len(indices), self.batch_size):
            stretch = slice(start, start + self.batch_size)
            yield from self._stretch(source, maker, indices[stretch], words[stretch])

    def _stretch(
        self, source: IndexedSource, maker: RowMaker, indices: np.ndarray, words: np.ndarray
    ) -> Iterable[Chunk]:
        plain = self.keep is None and self.copies == 1
        if plain and (batch := maker.whole_batch(indices, words[:, 0])):
            keys = [source.key(index) for index in indices.tolist()]
            return [Chunk(batch | {"key": keys}, Tally(usable=len(keys)))]
        pairs = zip(indices.tolist(), words.tolist(), strict=True)
        return self._chunks(self._indexed(source, maker, *pair) for pair in pairs)

    def _indexed(
        self, source: IndexedSource, maker: RowMaker, index: int, words: list[int]
    ) -> list[Row] | Skip:
        sample = fetch(source, index, self.keep)
        if isinstance(sample, Skip):
            return sample
        if maker.vectorised:
            return _keyed(sample.key, (maker.from_index(source, index, word) for word in words))
        return _keyed(sample.key, (maker.from_sample(sample, word) for word in words))

    def over_records(self, records: Iterable[Record]) -> Iterator[Chunk]:
        maker = RowMaker(self.transform)
        return self._chunks(self._streamed(maker, *record) for record in records)

    def _streamed(
        self, maker: RowMaker, shard: int, number: int, sample: Sample | Skip
    ) -> list[Row] | Skip:
        words = (derive(self.seed, "pass", shard, number, copy) for copy in range(self.copies))
        return _keyed(sample.key, (maker.from_sample(sample, word) for word in words))

    def _chunks(self, outcomes: Iterable[list[Row] | Skip]) -> Iterator[Chunk]:
        """Full batches, then a short one. A chunk may hold no rows, only counts."""
        rows: list[Row] = []
        tally = Tally()
        for outcome in outcomes:
            if isinstance(outcome, Skip):
                tally.add(outcome)
                # Handed over at once, so that an outage is noticed and a stop is not held up.
                if outcome.kind == BROKEN or tally.counts.total() >= _MOST_SKIPS_HELD:
                    yield Chunk({}, tally)
                    tally = Tally()
                continue
            tally.usable += 1
            rows += outcome
            while len(rows) >= self.batch_size:
                yield Chunk(collate(rows[: self.batch_size]), tally)
                rows, tally = rows[self.batch_size :], Tally()
        if rows or tally.counts or tally.usable:
            yield Chunk(collate(rows), tally)


def _keyed(key: str, copies: Iterable[Row | Skip]) -> list[Row] | Skip:
    rows = []
    for row in copies:
        if isinstance(row, Skip):
            return row
        rows.append({**row, "key": key})
    return rows
