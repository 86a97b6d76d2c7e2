"""From a source's records to rows, and from rows to batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from gencore.data.loader.bad_samples import BAD, BROKEN, EMPTY, FILTERED, Skip, Tally
from gencore.data.order import Generators, uniform
from gencore.data.source import (
    BadSample,
    BrokenShard,
    Filter,
    IndexedSource,
    Sample,
    StreamSource,
    Transform,
)
from gencore.errors import UserError

Row = dict[str, Any]
Batch = dict[str, Any]


@dataclass
class Chunk:
    """What a reader hands over: a batch, what was skipped on the way, and how far it has come."""

    batch: Batch
    tally: Tally
    cursor: Any = None

    def pin_memory(self) -> "Chunk":
        pinned = {k: v.pin_memory() for k, v in self.batch.items() if torch.is_tensor(v)}
        return replace(self, batch=self.batch | pinned)


def collate(rows: Sequence[Row]) -> Batch:
    """Arrays and numbers become tensors (Python floats as float32); the rest become lists."""
    return {name: _stack(name, [row[name] for row in rows]) for name in (rows[0] if rows else ())}


def _stack(name: str, values: list[Any]) -> torch.Tensor | list[Any]:
    first = values[0]
    if isinstance(first, np.ndarray | torch.Tensor):
        if len(shapes := {tuple(value.shape) for value in values}) > 1:
            raise UserError(
                f"The samples' {name} differ in shape, such as {min(shapes)} and {max(shapes)}. "
                "Use data that was all made the same way."
            )
        return torch.stack(values) if torch.is_tensor(first) else _as_column(np.stack(values))
    if isinstance(first, int | float):
        return torch.tensor(values)
    return _as_column(np.array(values)) if isinstance(first, np.generic) else values


def _as_column(values: Any) -> Any:
    if not isinstance(values, np.ndarray):
        return values
    if values.dtype.kind in "OSU":
        return values.tolist()
    return torch.from_numpy(np.require(np.asarray(values), requirements=["C", "W"]))


def to_device(batch: Batch, device: torch.device) -> Batch:
    # Only a copy from pinned memory is safe to leave unfinished.
    non_blocking = device.type == "cuda"
    return {
        name: value.to(device, non_blocking=non_blocking) if torch.is_tensor(value) else value
        for name, value in batch.items()
    }


def screen(sample: Sample, keep: Filter | None) -> Sample | Skip:
    try:
        rule = keep(sample) if keep else None
    except BadSample as error:
        return Skip(BAD, sample.key, str(error))
    return sample if rule is None else Skip(FILTERED, sample.key, rule)


def fetch(source: IndexedSource, index: int, keep: Filter | None = None) -> Sample | Skip:
    try:
        return screen(source[index], keep)
    except BadSample as error:
        return Skip(BAD, source.key(index), str(error))


def read_shard(
    source: StreamSource, shard: int, keep: Filter | None, share: int = 0, shares: int = 1
) -> Iterator[tuple[int, Sample | Skip]]:
    """One of `shares` disjoint parts of a shard: each record with its number in the shard."""
    number = -1
    try:
        for number, record in enumerate(source.read(shard)):
            if number % shares != share:
                continue
            if isinstance(record, Sample):
                yield number, screen(record, keep)
            else:
                yield number, Skip(BAD, record[0], str(record[1]))
    except BrokenShard as error:
        if share == 0:  # so that a shard with several readers counts once
            yield number + 1, Skip(BROKEN, source.key(shard), str(error))
    else:
        if number < 0 and share == 0:
            yield 0, Skip(EMPTY, source.key(shard), "it holds no samples")


class RowMaker:
    """Applies a transform, with all of a sample's randomness coming from one 64-bit word."""

    def __init__(self, transform: Transform) -> None:
        self._transform: Any = transform
        self._generators = Generators()
        self.vectorised = hasattr(transform, "batch")

    def from_sample(self, sample: Sample | Skip, word: int) -> Row | Skip:
        if isinstance(sample, Skip):
            return sample
        try:
            return self._transform(sample, self._generators.at(word))
        except BadSample as error:
            return Skip(BAD, sample.key, str(error))

    def from_index(self, source: IndexedSource, index: int, word: int) -> Row | Skip:
        try:
            if not self.vectorised:
                return self.from_sample(source.draw(index, word), word)
            columns = self._transform.batch(np.array([index]), uniform(np.array([word], np.uint64)))
        except BadSample as error:
            return Skip(BAD, source.key(index), str(error))
        return {name: values[0] for name, values in columns.items()}

    def whole_batch(self, indices: np.ndarray, words: np.ndarray) -> Batch | None:
        """None if the samples must be read one by one, as when one of them is bad."""
        if not self.vectorised:
            return None
        try:
            columns = self._transform.batch(indices, uniform(words))
        except BadSample:
            return None
        return {name: _as_column(values) for name, values in columns.items()}
