"""A quick look at the data before work starts. Every rank looks at the same samples."""

import math
from collections.abc import Iterator

import numpy as np

from gencore.data.loader.bad_samples import (
    AT_START,
    BAD,
    BROKEN,
    FILTERED,
    Skip,
    SkipLimits,
    SkipStreak,
    Tally,
    check_bad_share,
    nothing_usable,
)
from gencore.data.loader.collate import Row, RowMaker, fetch, read_shard
from gencore.data.order import derive, visit
from gencore.data.source import Filter, IndexedSource, Source, StreamSource, Transform

_FEWEST_TRIED, _MOST_TRIED = 16, 256
_MOST_SKIPPED, _MOST_BROKEN = 2_000, 3


def probe(
    source: Source,
    transform: Transform,
    keep: Filter | None = None,
    *,
    max_bad_share: float = 1.0,
    kept: np.ndarray | None = None,
) -> None:
    """Raise a UserError if nothing is usable, or too much is bad. `kept` narrows the indices."""
    limits = AT_START
    if isinstance(source, IndexedSource):
        # A finite set can be searched to its end for a sample that the filter keeps.
        limits = SkipLimits({**AT_START.skips, FILTERED: math.inf}, math.inf)
    tally, streak = Tally(), SkipStreak(source.name, limits)
    for row in _rows(source, RowMaker(transform), keep, kept):
        if isinstance(row, Skip):
            tally.add(row)
            if not tally.usable:
                streak.add(row)
        else:
            tally.usable += 1
        if tally.usable and _seen_enough(tally, max_bad_share):
            check_bad_share(source.name, tally, max_bad_share)
            return
    if not tally.usable:
        raise nothing_usable(source.name, tally)
    check_bad_share(source.name, tally, max_bad_share, whole=True)


def _seen_enough(tally: Tally, share: float) -> bool:
    if share >= 1 or tally.tried > _MOST_TRIED or tally.counts.total() > _MOST_SKIPPED:
        return True
    if tally.counts[BROKEN] >= _MOST_BROKEN:  # each further one may cost its retries
        return True
    return tally.tried >= _FEWEST_TRIED and tally.counts[BAD] <= share * tally.tried / 2


def _rows(
    source: Source, maker: RowMaker, keep: Filter | None, kept: np.ndarray | None
) -> Iterator[Row | Skip]:
    if isinstance(source, StreamSource):
        for shard in visit(len(source.shards)):
            for number, sample in read_shard(source, shard, keep):
                yield maker.from_sample(sample, derive(shard, number))
        return
    assert isinstance(source, IndexedSource)
    for place in visit(len(source) if kept is None else len(kept)):
        index = place if kept is None else int(kept[place])
        if keep and isinstance(skip := fetch(source, index, keep), Skip):
            yield skip
        else:
            yield maker.from_index(source, index, derive(index))
