"""One pass over a source, for evaluation."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch

from gencore.console import say, warn
from gencore.data.loader.bad_samples import Skip, SkipStreak, Tally, Warnings
from gencore.data.loader.collate import Batch, Chunk, to_device
from gencore.data.loader.one_pass import Pass
from gencore.data.loader.preflight import probe
from gencore.data.loader.records import records, up_to
from gencore.data.loader.workers import Read, read_ahead
from gencore.data.order import shuffled, spread, visit
from gencore.data.source import Filter, IndexedSource, Sample, Source, Transform
from gencore.errors import UserError
from gencore.processes.world import World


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
    one_pass = Pass(source, transform, keep, seed, batch_size)
    probe(one_pass, 1.0)
    tally = Tally()
    read = partial(_read_stream, one_pass, limit, world.rank, world.size)
    if isinstance(source, IndexedSource):
        indices = _subset(source, among, keep, limit, tally if world.is_main else Tally())
        read = partial(one_pass.over, np.array_split(indices, world.size)[world.rank])
    return _filled(_batches(source, read, workers, world, tally, limit is None), batch_size)


def draw_samples(source: Source, count: int, seed: int) -> Iterator[Sample]:
    """At most `count` samples in an order that the seed decides; of a stream, early ones."""
    units = shuffled(source.unit_count(), seed, np.arange(min(source.unit_count(), count)))
    found: Any = (record.sample for record in itertools.islice(records(source, units), count))
    if not isinstance(source, IndexedSource):
        first = [sample for sample in found if isinstance(sample, Sample)]
        found = (first[place] for place in np.random.default_rng(seed).permutation(len(first)))
    for sample in found:
        if isinstance(sample, Skip):
            warn(f"skipped {sample.key}: {sample.reason}.")
        else:
            yield sample


def some_captions(source: Source) -> list[str]:
    """Those of up to 2,000 samples from all over `source`, or of a stream's first 500."""
    count = 2000 if isinstance(source, IndexedSource) else 500
    found = itertools.islice(records(source, visit(source.unit_count())), count)
    return [text for *_, one in found if isinstance(one, Sample) for text in one.captions]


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


def _batches(
    source: Source, read: Read, workers: int, world: World, tally: Tally, whole: bool
) -> Iterator[Batch]:
    warnings, streak = Warnings(), SkipStreak(source.name)
    warnings.name(tally.examples)
    with closing(read_ahead(read, workers, world.device)) as chunks:
        for chunk in chunks:
            tally.merge(chunk.tally)
            warnings.name(chunk.tally.examples)
            streak.add_broken_shards(chunk.tally)
            if chunk.batch:
                yield to_device(chunk.batch, world.device)
    if whole:
        tally.require_all_shards(source, f"{source.name} was not read whole", whole=world.size == 1)
    if losses := tally.losses():
        who = f"Rank {world.rank} read" if world.size > 1 else "Read"
        say(f"{who} {tally.usable:,} samples of {source.name}: {losses}.", every_rank=True)


def _subset(
    source: IndexedSource, among: Any, keep: Filter | None, limit: int | None, tally: Tally
) -> np.ndarray:
    allowed = np.arange(len(source)) if among is None else np.flatnonzero(among)
    if limit is None or limit >= len(allowed):
        return allowed
    if keep is None:
        return allowed[spread(len(allowed), limit)]
    chosen, in_any_order = [], map(allowed.item, visit(len(allowed)))
    for index, _, sample in up_to(limit, records(source, in_any_order, keep)):
        if isinstance(sample, Skip):
            tally.add(sample)
        else:
            chosen.append(index)
    return np.sort(np.array(chosen, np.int64))


def _read_stream(
    one_pass: Pass, limit: int | None, rank: int, ranks: int, worker: int, workers: int
) -> Iterator[Chunk]:
    source, keep, count = one_pass.source, one_pass.keep, one_pass.source.unit_count()
    if limit is None:
        # Whole shards where there are enough; a rank's share never depends on its workers.
        shards = range(rank % count, count, ranks)[worker::workers]
        shares = len(range(rank % count, max(ranks, count), count))
        return one_pass.chunks(records(source, shards, keep, rank // count, shares))
    # Every reader passes over the same records, so the subset is the same for any number.
    first = up_to(limit, records(source, visit(count), keep))
    return one_pass.chunks(itertools.islice(first, worker * ranks + rank, None, workers * ranks))
