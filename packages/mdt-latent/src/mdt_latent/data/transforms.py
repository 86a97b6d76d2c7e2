"""From a source's samples to rows of a batch. A sample that does not fit is skipped."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gencore.data import BadSample, Sample
from gencore.settings import Size, as_size, sides
from mdt_latent.data.conditions import Condition
from mdt_latent.data.crop import CentreCrop
from mdt_latent.data.latent_shards import CACHED, read_latent
from mdt_latent.data.pairs import PARTNER
from mdt_latent.data.views import VIEWS


@dataclass(frozen=True)
class LatentShape:
    """What a shard's latents look like."""

    channels: int
    size: Size
    is_pixels: bool

    @classmethod
    def of(cls, array: np.ndarray) -> "LatentShape":
        return cls(len(array), as_size(*array.shape[1:]), array.dtype == np.uint8)

    def __str__(self) -> str:
        return f"{'uint8 ' * self.is_pixels}{(self.channels, *sides(self.size))}"


@dataclass(frozen=True)
class LatentTransform:
    """Gives "image" through a crop or "latent" of a shape, and "label" or the condition's input."""

    content: CentreCrop | LatentShape
    num_classes: int
    condition: Condition = field(default=Condition(), kw_only=True)
    renumbering: Sequence[int | None] = field(default=(), kw_only=True)
    """The model's label for each of the data's, where they differ."""

    def __call__(self, sample: Sample, rng: np.random.Generator) -> dict[str, Any]:
        row, pair = self.condition.row(sample, rng), self.condition.pair
        if self.num_classes:
            if sample.label is None:
                raise BadSample("it has no label")
            if not 0 <= sample.label < self.num_classes:
                raise BadSample(f"its label {sample.label} is not below {self.num_classes}")
            row["label"] = self.renumbering[sample.label] if self.renumbering else sample.label
        if CACHED in sample.members:
            row |= {name: one for name, one in sample.members.items() if name in (PARTNER, VIEWS)}
            return row | {"latent": sample.members[CACHED]}
        if isinstance(self.content, CentreCrop):
            row |= self.content(sample, rng)
            if pair and pair.made_by:
                row[PARTNER] = pair.made_from(row["image"])
            elif pair:
                assert sample.partner is not None, "a source of pairs skips a lone picture"
                row[PARTNER] = pair.read(sample.partner, self.content)
            return row
        latent = read_latent(sample.members)
        if LatentShape.of(latent) != self.content:
            raise BadSample(f"its latent has shape {LatentShape.of(latent)}, not {self.content}")
        return row | {"latent": latent}
