"""The training loop's view of data: one rank's micro-batches for each step, without end."""

from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np

from gencore.data.formats.table_files import what_changed
from gencore.data.loader.bad_samples import BAD, Tally, Warnings
from gencore.data.loader.collate import Batch, Chunk, to_device
from gencore.data.loader.indexed import IndexedFeed, select
from gencore.data.loader.preflight import probe
from gencore.data.loader.resident import Resident
from gencore.data.loader.streamed import StreamFeed
from gencore.data.loader.workers import read_ahead
from gencore.data.order import ShareFilter
from gencore.data.source import Filter, IndexedSource, Source, StreamSource, Transform
from gencore.errors import UserError
from gencore.processes.world import World

_STATE_VERSION = 1


class Batches(Iterator[list[Batch]], AbstractContextManager["Batches"]):
    """`next(batches)` is a list of `accumulation` equal micro-batches on this rank's device.

    All ranks make it together, and call `state_dict` and `counts` together.
    `val_share` is what to leave out: a flag for each sample, or a stream's filter.
    """

    def __init__(
        self,
        source: Source,
        transform: Transform,
        world: World,
        *,
        global_batch_size: int,
        device_batch_size: int | None = None,
        seed: int,
        workers: int | None = 0,
        keep: Filter | None = None,
        max_bad_share: float | None = None,
        val_share: np.ndarray | ShareFilter | None = None,
    ) -> None:
        self._batch_size = _share_of_one_rank(global_batch_size, world.size)
        self.accumulation = _accumulation(self._batch_size, device_batch_size)
        self.samples_per_epoch: int | None = None
        self.source, self._world, self._workers = source, world, world.workers(workers)
        if max_bad_share is not None:
            source.max_bad_share = max_bad_share
        self._chunks: Generator[Chunk, None, None] | None = None
        self._warnings = Warnings()
        self._up_front = Tally()  # by the filter on an indexed source; found anew at each start
        self._resumed: Counter[str] = Counter()  # by all ranks, before this start
        self._tally = Tally()  # by this rank, since this start

        self._feed: IndexedFeed | StreamFeed
        share = (seed, self._batch_size, world.rank, world.size)
        if isinstance(source, StreamSource):
            keep = replace(val_share, keep=keep) if isinstance(val_share, ShareFilter) else keep
            self._feed = StreamFeed(source, transform, keep, *share, max(self._workers, 1))
            probe(self._feed)
            return
        assert isinstance(source, IndexedSource)
        kept = None
        if keep:
            kept, self._up_front = select(source, keep, world)
            # What the filter dropped was readable, so it speaks for the data too.
            self._up_front.usable = len(source) - self._up_front.counts[BAD]
            self._up_front.check_bad_share(source.name, source.max_bad_share, whole=True)
            self._warnings.name(self._up_front.examples, every_rank=False)
        if isinstance(val_share, np.ndarray):
            others = np.flatnonzero(~val_share)
            kept = others if kept is None else np.intersect1d(kept, others)
            if not len(kept):
                raise UserError("--val-share leaves nothing to train on. Lower it.")
        self._feed = IndexedFeed(source, transform, None, *share, kept)
        probe(self._feed, kept=kept)
        self.samples_per_epoch = self._feed.size
        self._resident = Resident(len(source), world.device)

    def __next__(self) -> list[Batch]:
        feed = self._feed
        chunk = self._indexed_chunk(feed) if isinstance(feed, IndexedFeed) else self._read_ahead()
        self._feed.advance(chunk.cursor)
        self._tally.merge(chunk.tally)
        if self._world.is_main:
            self._warnings.name(chunk.tally.examples)
        self._tally.require_all_shards(self.source, "Training has stopped", whole=False)
        size = self._batch_size // self.accumulation
        return [
            {name: values[start : start + size] for name, values in chunk.batch.items()}
            for start in range(0, self._batch_size, size)
        ]

    def _read_ahead(self) -> Chunk:
        if self._chunks is None:
            self._chunks = read_ahead(self._feed.read, self._workers, self._world.device)
        chunk = next(self._chunks)
        return replace(chunk, batch=to_device(chunk.batch, self._world.device))

    def _indexed_chunk(self, feed: IndexedFeed) -> Chunk:
        """Once the device holds nearly all of a small set, the workers end."""
        indices = feed.indices(feed.position)
        if not self._resident.is_enough(feed.size, self._batch_size):
            chunk = self._read_ahead()
        else:
            self.close()
            if batch := self._resident.batch(indices):
                return Chunk(batch, Tally(usable=len(indices)), feed.position + feed.stride)
            chunk = feed.chunk(feed.position)
            chunk.batch = to_device(chunk.batch, self._world.device)
        if chunk.is_fixed is not None:
            self._resident.keep(chunk.batch, indices, chunk.is_fixed)
        return chunk

    def counts(self) -> dict[str, int]:
        """What was skipped or filtered, in total over ranks and resumes."""
        before = Counter(self.source.lost_counts) + self._up_front.counts
        return {BAD: 0, **(before + self._counts_while_training())}

    def named_problems(self) -> dict[str, str]:
        """The bad samples and broken shards that were warned of, with their reasons."""
        return {**self.source.lost_samples, **self._warnings.named}

    def _counts_while_training(self) -> Counter[str]:
        total = Tally.total(self._world.gather(vars(self._tally)))
        # The main rank names what the others met, so that each sample is named only once.
        self._warnings.name(total.examples, every_rank=False)
        return self._resumed + total.counts

    def state_dict(self) -> dict[str, Any]:
        """What has been consumed, as JSON. The same on every rank."""
        return {
            "version": _STATE_VERSION,
            "fingerprint": self.source.fingerprint,
            "first_digest": self.source.first_digest,
            "streamed": isinstance(self.source, StreamSource),
            "counts": dict(self._counts_while_training()),
            **self._feed.state(self._world),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["version"] > _STATE_VERSION:
            raise UserError("This run was saved by a newer version. Upgrade to resume it.")
        is_same = state["fingerprint"] == self.source.fingerprint
        if state.get("first_digest") and self.source.first_digest:  # The address may have changed.
            is_same = state["first_digest"] == self.source.first_digest
        if not is_same or state["streamed"] != isinstance(self.source, StreamSource):
            way_forward = self.source.way_forward or "Restore the data, or start a new run."
            raise UserError(
                f"The setting `data` ({self.source.name}) gives other samples than when this run "
                f"began: {what_changed(self.source)}. {way_forward}"
            )
        self.close()
        self._feed.restore(state)
        self._resumed, self._tally = Counter(state["counts"]), Tally()

    def close(self) -> None:
        """End the workers, and drop what they had read ahead."""
        if self._chunks is not None:
            self._chunks.close()
            self._chunks = None

    def __exit__(self, *exception: object) -> None:
        self.close()


def _share_of_one_rank(global_batch_size: int, ranks: int) -> int:
    share, left_over = divmod(global_batch_size, ranks)
    if global_batch_size < 1:
        raise UserError(f"The global batch size is {global_batch_size}. Use {ranks} or more.")
    if left_over:
        sizes = " or ".join(str(n * ranks) for n in (share, share + 1) if n)
        raise UserError(
            f"{ranks} processes cannot share a global batch of {global_batch_size} equally. "
            f"Use a multiple of {ranks}, such as {sizes}."
        )
    return share


def _accumulation(batch_size: int, device_batch_size: int | None) -> int:
    if device_batch_size is None:
        return 1
    if device_batch_size < 1:
        raise UserError(f"The device batch size is {device_batch_size}. Use 1 or more.")
    fewest = -(-batch_size // device_batch_size)
    return next(count for count in range(fewest, batch_size + 1) if batch_size % count == 0)
