"""Whether samples are near copies of training images.

The rule is that of Yoon et al., "Diffusion Probabilistic Models Generalize when They Fail to
Memorize" (2023): a sample is a copy if its nearest training image, in pixels, is less than a third
as far away as the second nearest. Twins of the nearest, such as a JPEG of it, do not count as that.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from gencore.data.twins import are_twins, sketch
from gencore.pictures import grid, to_picture, to_uint8, with_channels
from gencore.processes import World

RATIO = 1 / 3
MOST_SAMPLES = 4096
_SIDE, _SHOWN_SIDE = 32, 64  # of the images that are compared, and of those on the sheet
_ROWS = 8
_TWIN = 0.05 * (3 * _SIDE**2) ** 0.5  # pixels differ by a twentieth of their range
_FALSE_ALARMS = 0.01


@dataclass(frozen=True)
class Copies:
    scores: dict[str, float]
    sheet: Image.Image
    """The closest samples, each beside its nearest training image."""


class CopySearch:
    """Give it every sample, then let it pass over the training images twice."""

    def __init__(self, world: World) -> None:
        self._world, self._samples = world, list[Tensor]()

    def add(self, images: Tensor) -> Tensor:
        """(B, C, H, W) samples of this rank. Returns them, so that it can stand in a loop."""
        room = MOST_SAMPLES // self._world.size - len(self._samples)
        self._samples.extend(_shrunk(images[:room], _SHOWN_SIDE))
        return images

    def compare(
        self, training: Callable[[], Iterable[Tensor]], held_out: Iterable[Tensor]
    ) -> Copies | None:
        """Each rank gives its share of both sets. None for fewer than two training images."""
        world = self._world
        shrunk = [image for images in held_out for image in _shrunk(images, _SHOWN_SIDE)]
        samples, real = _of_all_ranks(self._samples, world), _of_all_ranks(shrunk, world)
        queries = torch.cat([samples, real])
        first, nearest, count = _search(queries, training(), world)
        if count < 2:
            return None
        second, _, _ = _search(queries, training(), world, unlike=nearest)
        ratios = (first / second).masked_fill(second.isinf() & (first > _TWIN), 1)
        of_samples, of_real = ratios[: len(samples)], ratios[len(samples) :]
        scores, limit = {}, RATIO
        if len(real):
            # Where real images resemble each other that much, a copy must be closer than they are.
            # One that is itself a copy of a training image says nothing about that.
            pairs = zip(real, nearest[len(samples) :], strict=True)
            unseen = of_real[torch.tensor([not _are_twins(*pair) for pair in pairs])]
            if len(unseen):
                limit = min(max(float(unseen.quantile(_FALSE_ALARMS)), RATIO / 4), RATIO)
            scores["copied_share_real"] = float((of_real < limit).double().mean())
        scores["copied_share"] = float((of_samples < limit).double().mean())
        rows = of_samples.argsort(stable=True)[:_ROWS]
        sheet = grid(
            torch.stack([samples[rows], nearest[rows]], dim=1).flatten(0, 1),
            columns=2,
            row_labels=[
                f"{'copy' if r < limit else 'no copy'}: ratio {r:.2f}" for r in of_samples[rows]
            ],
            column_labels=["sample", "training"],
        )
        return Copies(scores | {"searched_count": count}, sheet)


def _search(
    queries: Tensor, training: Iterable[Tensor], world: World, unlike: Tensor | None = None
) -> tuple[Tensor, Tensor, int]:
    """Each query's least distance, its nearest training image, and the number of those.

    The twins of a query's row in `unlike` are passed over.
    """
    points = _points(queries if unlike is None else torch.cat([queries, unlike])).to(world.device)
    distances, nearest, count = torch.full((len(queries),), torch.inf), torch.zeros_like(queries), 0
    for batch in training:
        images = _shrunk(batch, _SHOWN_SIDE)
        both = _points(torch.cat([images, images.flip(3)])).to(world.device)
        found = torch.minimum(*torch.cdist(points, both).cpu().chunk(2, dim=1))  # (points, images)
        if unlike is not None:
            found = found[: len(queries)].masked_fill(found[len(queries) :] < _TWIN, torch.inf)
        least, places = found.min(1)
        is_nearer = least < distances
        nearest[is_nearer] = images[places[is_nearer]]
        distances, count = distances.minimum(least), count + len(images)
    distances, owners = world.concatenate(distances[None]).min(0)
    nearest = world.sum(nearest * (owners == world.rank)[:, None, None, None])
    return distances, nearest, sum(world.gather(count))


def _are_twins(one: Tensor, other: Tensor) -> bool:
    return bool(are_twins(sketch(to_picture(one)), sketch(to_picture(other))).any())


def _shrunk(images: Tensor, side: int) -> Tensor:
    """uint8 (B, 3, side, side) on the CPU. Smaller images are enlarged."""
    images = with_channels(to_uint8(images).cpu(), 3)
    return F.interpolate(images.float(), side, mode="area").round().to(torch.uint8)


def _points(images: Tensor) -> Tensor:
    return F.interpolate(images.float(), _SIDE, mode="area").flatten(1) / 255 - 0.5


def _of_all_ranks(images: list[Tensor], world: World) -> Tensor:
    empty = torch.empty(0, 3, _SHOWN_SIDE, _SHOWN_SIDE, dtype=torch.uint8)
    return world.concatenate(torch.stack(images) if images else empty)
