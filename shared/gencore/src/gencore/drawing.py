"""The batches of one call of `generate`: their seeds, their noise, and the frames of a walk."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import TypeVar

import torch
from torch import Tensor

from gencore.errors import UserError

__all__ = ["Batch", "Callback", "plan_batches", "walk"]

T = TypeVar("T")
Callback = Callable[[int, Tensor], object]
"""Gets a step's number, from 0, and its estimate of a batch's pictures: uint8 (B, C, H, W)."""


@dataclass(frozen=True)
class Batch:
    """Each picture lies a `share` of the way from one stop to another. Outside a walk, none."""

    starts: Sequence[int]
    ends: Sequence[int]
    shares: Sequence[float]
    seeds: Sequence[int]
    """Of all stops, as is `noise`, which the caller gave."""
    noise: Tensor | None

    @property
    def is_between_stops(self) -> bool:
        return any(self.shares)

    def pick(self, items: Sequence[T] | Tensor, *, at_ends: bool = False) -> list[T]:
        """Each picture's item. Where there are fewer items than stops, they repeat."""
        return [items[stop % len(items)] for stop in (self.ends if at_ends else self.starts)]  # type: ignore[misc]

    def lerp(self, start: Tensor, end: Tensor) -> Tensor:
        return start.lerp(
            end, torch.tensor(self.shares).to(start).view(-1, *[1] * (start.ndim - 1))
        )

    def noise_rows(
        self, draw: Callable[[Sequence[int]], Iterator[Tensor]], shape: Sequence[int]
    ) -> Iterator[Tensor]:
        """The sampler's draws (B, *shape) in turn: those given, then `draw(seeds)`'s later ones."""
        if self.noise is not None and self.noise.shape[1:][-3:] != tuple(shape):
            raise UserError(
                f"`noise` must have the shape (N, {', '.join(map(str, shape))}), or a further axis "
                f"after N for the noise of each step, not {tuple(self.noise.shape)}."
            )

        def rows(at_ends: bool) -> Iterator[Tensor]:
            drawn = draw(self.pick(self.seeds, at_ends=at_ends))
            if self.noise is None:
                return drawn
            given = torch.stack(self.pick(self.noise, at_ends=at_ends)).float()
            given = given.view(len(given), -1, *shape)
            return chain(given.unbind(1), islice(drawn, given.shape[1], None))

        return map(self._turn, rows(False), rows(True)) if self.is_between_stops else rows(False)

    def _turn(self, start: Tensor, end: Tensor) -> Tensor:
        """Along an arc, since the straight line between two noises is too quiet in its middle."""
        angles = torch.tensor(self.shares).to(start).view(-1, 1, 1, 1) * math.pi / 2
        mixed = angles.cos() * start + angles.sin() * end
        norms = [one.square().sum((1, 2, 3), keepdim=True).sqrt() for one in (start, end, mixed)]
        return mixed * (self.lerp(*norms[:2]) / norms[2])


def walk(stops: int, frames: int) -> list[tuple[int, int, float]]:
    """For each frame the stop before it, the one after it and the share of the way. It loops."""
    if stops < 2 or frames < stops:
        raise UserError(
            f"A walk needs 2 seeds or conditions or more, and a frame for each. There are {stops}, "
            f"and {frames} frames."
        )
    places = (divmod(frame * stops, frames) for frame in range(frames))
    return [(stop, (stop + 1) % stops, rest / frames) for stop, rest in places]


def plan_batches(
    count: int, seed: int | Sequence[int], noise: Tensor | None, frames: int | None, size: int
) -> list[Batch]:
    """For `count` pictures, or one for each listed seed or row of `noise`. Or a walk through them.

    Seeds count up from `seed`, unless it lists them.
    """
    lengths = {len(one) for one in (seed, noise) if isinstance(one, Sequence | Tensor)}
    lengths |= {count} if count > 1 or not lengths else set()
    if min(count, size, *lengths) < 1:
        raise UserError("`num`, `batch_size` and the number of seeds must be 1 or more.")
    if len(lengths) > 1 and frames is None:
        raise UserError(
            f"The conditions × `num`, the seeds and the noise ask for {sorted(lengths)} pictures. "
            "Give as many of each."
        )
    total = max(lengths)
    seeds = seed if isinstance(seed, Sequence) else range(seed, seed + total)
    rows = [(stop, stop, 0.0) for stop in range(total)] if frames is None else walk(total, frames)
    parts = (zip(*rows[first : first + size], strict=True) for first in range(0, len(rows), size))
    return [Batch(starts, ends, shares, seeds, noise) for starts, ends, shares in parts]
