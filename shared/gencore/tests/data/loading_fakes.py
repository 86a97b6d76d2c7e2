"""Small sources and transforms for the loader's tests. Importable, so that spawn can use them."""

import itertools
import os
import time
from pathlib import Path

import numpy as np
import torch

from gencore.data.source import BadSample, BrokenShard, IndexedSource, Sample, StreamSource
from gencore.errors import Stopped, UserError


class Numbers(IndexedSource):
    kind = "numbers"
    classes = ("zero", "one")

    def __init__(self, size, bad=()):
        self.name, self.fingerprint = "numbers", f"numbers-{size}"
        self.size, self.bad, self.reads = size, bad, 0

    def __len__(self):
        return self.size

    def key(self, index):
        return f"n{index}"

    def __getitem__(self, index):
        self.reads += 1
        if index in self.bad:
            raise BadSample("it is torn")
        return Sample(self.key(index), label=index)


class Shards(StreamSource):
    """Sample n of shard s has the label 10,000 s + n. A broken shard fails after its samples."""

    kind = "shards"

    def __init__(self, lengths, bad=(), broken=()):
        self.name, self.fingerprint = "shards", f"shards-{len(lengths)}"
        self.shards = [f"s{shard}.tar" for shard in range(len(lengths))]
        self.lengths, self.bad, self.broken, self.opened = lengths, bad, broken, []

    def labels(self):
        return [10_000 * s + n for s, length in enumerate(self.lengths) for n in range(length)]

    def read(self, shard):
        self.opened.append(shard)
        for label in range(10_000 * shard, 10_000 * shard + self.lengths[shard]):
            key = f"n{label}"
            yield (key, BadSample("it is torn")) if label in self.bad else Sample(key, label=label)
        if shard in self.broken:
            raise BrokenShard("the connection was lost")


def describe(sample, rng):
    return {"id": sample.label, "noise": rng.random(2, np.float32), "name": sample.key}


def drop_odd(sample):
    return "odd" if sample.label % 2 else None


def drop_all(sample):
    return "min_size"


def reject(sample, rng):
    raise BadSample("it has no caption")


def encode(batch):
    return {
        "vector": (batch["noise"] + torch.rand(len(batch["id"]), 2)).half(),
        "label": batch["id"].numpy(),
        "captions": [[f"é {name}\n", "second"] for name in batch["name"]],
    }


def stopping_after(batches):
    """`encode`, until it raises what a stop signal's handler does."""
    calls = itertools.count()

    def interrupted(batch):
        if next(calls) >= batches:
            raise Stopped
        return encode(batch)

    return interrupted


class Vectorised:
    def __init__(self, bad=()):
        self.bad, self.calls = bad, 0

    def batch(self, indices, draws):
        self.calls += 1
        if np.isin(indices, self.bad).any():
            raise BadSample("it is not finite")
        return {"id": indices, "draw": draws}


def with_pid(sample, rng):
    return {"id": sample.label, "pid": os.getpid()}


def refuse_in_worker(sample, rng):
    if torch.utils.data.get_worker_info():
        raise UserError("No such column. Name another.")
    return describe(sample, rng)


class Stall:
    """Each worker gives one row, then notes its pid and blocks."""

    def __init__(self, folder):
        self.folder, self.given = Path(folder), False

    def __call__(self, sample, rng):
        if torch.utils.data.get_worker_info():
            if self.given:
                (self.folder / str(os.getpid())).touch()
                time.sleep(600)
            self.given = True
        return describe(sample, rng)


def files_of(folder):
    files = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
