"""What every kind of data looks like to a trainer: samples, read by number or shard by shard."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from gencore.data.rendering import UNREAD, Decoded, Rendering
from gencore.time_limit import TimeLimit

if TYPE_CHECKING:
    from gencore.data.inventory import Inventory


class BadSample(Exception):
    """One sample cannot be used. It is skipped, counted, and named with this reason."""


@dataclass
class Sample:
    """One record of a source. Its picture is decoded only when asked for."""

    key: str
    """Names the sample in messages: a relative path, or shard and key."""
    load_image: Callable[[int | None], Decoded] | None = None
    captions: tuple[str, ...] = ()
    label: int | None = None
    metadata: dict[str, Any] | None = None
    members: Mapping[str, Any] = field(default_factory=dict)
    """Everything else, by field: a shard's members as bytes, a cache's rows as arrays."""
    path: Path | None = None
    """The image's own file, where it has one."""
    fast: bool = False
    """Whether its pixels may differ slightly from a full decoding and Pillow's resize."""
    encoded: bytes | None = None
    """The bytes of the image's file, where it has no `path`."""
    rendering: Rendering = Rendering()  # noqa: RUF009 (frozen)
    partner: "Sample | None" = None
    """The condition, if the source was opened as pairs."""
    kept: Callable[..., np.ndarray] | None = None
    """In training, its slot in the cache of resized pictures: see `Resized.kept`."""

    def image(self, min_side: int | None = None, channels: int = 3) -> Image.Image:
        """The picture, upright, in L, RGB or RGBA. If `fast`, a JPEG may shrink to `min_side`."""
        if self.load_image is None:
            raise BadSample("it has no image")
        picture, rendering = self.load_image(min_side if self.fast else None), self.rendering
        if rendering.plain_images and getattr(picture, "format", None) == "HEIF":
            raise BadSample("HEIC is not read with --source.plain-images")
        if UNREAD in picture.info and not (rendering.first_picture or rendering.plain_images):
            raise BadSample(
                f"it has {picture.info[UNREAD]}; save each as a file, or give "
                "--source.first-picture to read only the first"
            )
        return rendering(picture, channels)


Found = Sample | tuple[str, BadSample]
"""A sample, or the key of one that cannot be read, with the reason."""


class Source(ABC):
    """Samples in units, which are single samples or shards. It is picklable, for workers."""

    name: str
    """The path or address that the user gave."""
    kind: str
    """For messages: "image folder", "WebDataset shards"."""
    fingerprint: str
    """Changes when the samples do, but not when the data is moved or copied."""
    unreadable: str | None = None
    """A sample that failed while `fields` were sought, with the reason; it may explain a gap."""
    classes: Sequence[str] = ()
    """Class names by label; empty when the source names none."""
    split: str | None = None
    """The split that was chosen; None if the data has no splits."""
    fields: frozenset[str] = frozenset()
    """What samples were seen to hold: "image", "caption", "label", and members or columns."""
    inventory: "Inventory | None" = None
    """Where captions and classes came from, and the notes on what was left out."""
    look: Any = None
    """The `Look` at its pictures, once it is opened. `look_of` gives one for any source."""
    first_digest: str | None = None
    """Of remote shards, a hash of their names and first sample, which tells them at any address."""

    way_forward: str | None = None
    """What the run that reads this source advises, should its samples have changed."""
    time_limit: TimeLimit | None = None
    """The budget within which it must be encoded, in a new run that has one."""
    may_lack_shards = False
    """Whether work goes on although shards are missing or have failed."""
    partner_columns: Sequence[str] = ()
    """Those in which its samples' conditions are sought."""
    lost_counts: Mapping[str, int] = {}
    lost_samples: Mapping[str, str] = {}
    """Of a cache: how many samples were left out when it was made, and why the first bad ones."""
    max_bad_share = 1.0
    """The share of its samples that may be unusable."""

    @abstractmethod
    def unit_count(self) -> int: ...

    @abstractmethod
    def key(self, unit: int, /) -> str:
        """The name of a unit in messages and logs, even of one that cannot be read."""

    @abstractmethod
    def read(self, unit: int, /) -> Iterator[Found]:
        """A unit's records in order. Raises `BrokenShard` if a shard fails for good."""

    def files(self, indices: Iterable[int] | None = None) -> Iterable[Path]:
        """The local files that hold all samples, or those at `indices`. Caches look for edits."""
        return ()

    def require_complete(self) -> None:  # noqa: B027
        """Refuse data of which the listing shows too much to be lost."""

    def stored_size(self, index: int) -> int | None:
        """The bytes of a sample's image, if that is known without reading it."""
        return None

    def unchecked(self) -> "Source":
        """The same data, without the trainer's demands on each sample."""
        return self

    def sample_count(self) -> int | None:
        """None for a stream, whose length is unknown."""
        return len(self) if isinstance(self, IndexedSource) else None


class IndexedSource(Source):
    """A finite set that can be read in any order."""

    fair_order: np.ndarray | None = None
    """What the function of this name has found, which took a reading of many samples."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Sample:
        """Raises `BadSample` for a record that cannot be read."""

    def draw(self, index: int, seed: int) -> Sample:
        """The sample for one use in training. Only a source with random transforms needs `seed`."""
        return self[index]

    def is_random(self) -> bool:
        return type(self).draw is not IndexedSource.draw

    def unit_count(self) -> int:
        return len(self)

    def key(self, index: int) -> str:
        return f"sample {index}"

    def read(self, index: int) -> Iterator[Found]:
        try:
            yield self[index]
        except BadSample as reason:
            yield self.key(index), reason


class StreamSource(Source):
    """Shards that can only be read from their start."""

    shards: Sequence[str]

    def unit_count(self) -> int:
        return len(self.shards)

    def key(self, shard: int) -> str:
        return self.shards[shard]

    def rough_count(self, enough: float) -> float:
        """The number of samples, judged by one shard. Counting stops once it is past `enough`."""
        for shard in range(min(len(self.shards), 3)):
            some = itertools.islice(self.read(shard), int(enough / len(self.shards)) + 1)
            with suppress(BrokenShard):
                if count := sum(1 for _ in some):
                    return count * len(self.shards)
        return math.inf


class BrokenShard(Exception):
    """The rest of a streamed shard cannot be had."""


Filter = Callable[[Sample], str | None]
"""Returns the name of the rule that drops a sample, or None to keep it. Sees no pixels."""

Transform = Callable[[Sample, np.random.Generator], dict[str, Any]]
"""Turns a sample into arrays, numbers and strings, drawing only from the generator given."""
