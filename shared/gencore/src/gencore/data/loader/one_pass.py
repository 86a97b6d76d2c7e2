"""Reading a stretch of a source once, in order and without stand-ins. Rows carry their "key"."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from gencore.data.loader.bad_samples import BROKEN, Skip, Tally
from gencore.data.loader.collate import Chunk, Row, collate
from gencore.data.loader.records import Reader, Record, records
from gencore.data.order import derive, random_words
from gencore.errors import UserError

_MOST_SKIPS_HELD = 1000


@dataclass
class Pass(Reader):
    """A sample's randomness depends on the seed, its place in the source and its copy alone."""

    copies: int = 1

    def __post_init__(self) -> None:
        for name, value in (("The batch size", self.batch_size), ("copies", self.copies)):
            if value < 1:
                raise UserError(f"{name} is {value}. Use 1 or more.")
        super().__post_init__()

    def over(self, units: np.ndarray, worker: int = 0, workers: int = 1) -> Iterator[Chunk]:
        """Several workers take turns, with a batch's worth of the `units` each."""
        for start in range(worker * self.batch_size, len(units), workers * self.batch_size):
            some, batch = units[start : start + self.batch_size], None
            if self.keep is None and self.copies == 1:
                batch = self.whole_batch(some, random_words(derive(self.seed, "pass"), some))
            if batch:
                keys = [self.source.key(index) for index in some.tolist()]
                yield Chunk(batch | {"key": keys}, Tally(usable=len(keys)))
            else:
                yield from self.chunks(records(self.source, some, self.keep))

    def chunks(self, found: Iterable[Record]) -> Iterator[Chunk]:
        """Full batches, then a short one. A chunk may hold no rows, only counts."""
        rows, tally = list[Row](), Tally()
        for outcome in map(self._copies, found):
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

    def _copies(self, record: Record) -> list[Row] | Skip:
        rows, (unit, number, _) = [], record
        if self.is_indexed:
            places = unit * self.copies + np.arange(self.copies)
            words = random_words(derive(self.seed, "pass"), places).tolist()
        else:
            words = [derive(self.seed, "pass", unit, number, copy) for copy in range(self.copies)]
        for word in words:
            if isinstance(row := self.row(record, word), Skip):
                return row
            rows.append({**row, "key": record.sample.key})
        return rows
