"""Caching a feature for each of a sample's captions, in rows of one shape."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gencore.data.scan import scan
from gencore.data.source import IndexedSource, Sample, Source, Transform

MAX_CAPTIONS = 5


@dataclass(frozen=True)
class EveryCaption:
    """A transform that adds a sample's first `slots` captions, for `unpack` to read."""

    inner: Transform
    slots: int

    @classmethod
    def fitting(cls, source: Source, inner: Transform) -> "EveryCaption":
        """With as many slots as a few of the samples need. A stream's samples get one."""
        if not isinstance(source, IndexedSource):
            return cls(inner, 1)
        batches = scan(source, lambda one, _: {"count": len(one.captions)}, batch_size=32, limit=32)
        most = max((int(batch["count"].max()) for batch in batches), default=1)
        return cls(inner, min(max(most, 1), MAX_CAPTIONS))

    def __call__(self, sample: Sample, rng: np.random.Generator) -> dict[str, Any]:
        own = (caption.replace("\0", "") for caption in sample.captions[: self.slots])
        return {**self.inner(sample, rng), "captions": "\0".join(own)}

    def unpack(self, batch: dict[str, Any]) -> tuple[list[list[str]], list[str]]:
        """Each sample's captions; and all in one list, repeated to fill every sample's slots."""
        captions = [joined.split("\0") for joined in batch["captions"]]
        return captions, [own[slot % len(own)] for own in captions for slot in range(self.slots)]
