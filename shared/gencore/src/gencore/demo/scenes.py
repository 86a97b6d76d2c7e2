"""The demo's data: one shape on a plain background, drawn from a seed."""

import hashlib
from functools import partial
from typing import Literal

import numpy as np
from PIL import Image

from gencore.data.source import IndexedSource, Sample
from gencore.demo.grid import CELLS, anchor, cell_of_pixel, silhouette
from gencore.demo.vocabulary import BACKGROUNDS, CAPTIONS, CLASSES, COLOURS, SCENES, SIZES
from gencore.errors import UserError

_VERSION = 2  # Part of the fingerprint: raise it whenever the pictures change.
_PER_CLASS = len(SCENES) // len(CLASSES)
_ALL = range(len(SCENES))
# Three of each class's thirty captions, and different ones from class to class.
_UNSEEN = [scene for scene in _ALL if (scene + 3 * (scene // _PER_CLASS)) % 10 == 0]
_SPLITS = {"train": sorted({*_ALL} - {*_UNSEEN}), "unseen": _UNSEEN, "held_out": list(_ALL)}
_STRIDE = 277  # Coprime to each split's length, so the captions come round in a mixed order.
_TINT = 8  # The most that a colour channel strays, of 255.


class Scenes(IndexedSource):
    """Captioned, labelled scenes, with the shape's mask (0 or 1) as `members["mask"]`.

    "train" leaves out a fixed tenth of the captions, "unseen" has only those, and "held_out" has
    fresh pictures of them all. A split shows each of its captions once before it repeats any.
    """

    kind = "demo scenes"
    classes = CLASSES

    def __init__(
        self,
        size: int = 32,
        *,
        seed: int = 0,
        count: int = 20_000,
        split: Literal["train", "unseen", "held_out"] = "train",
    ) -> None:
        if size < CELLS:
            raise UserError(f"Demo scenes need an image size of {CELLS} or more, not {size}.")
        if count < 1:
            raise UserError(f"The number of demo scenes must be at least 1, not {count}.")
        if split not in _SPLITS:
            raise UserError(f"The demo has no split {split!r}. Choose from {', '.join(_SPLITS)}.")
        self.size, self.seed, self.count = size, seed, count
        self.split: str = split
        self.name = "demo"
        self.fingerprint = f"demo-v{_VERSION}-{split}-{size}px-{count}-seed{seed}"

    def __len__(self) -> int:
        return self.count

    def key(self, index: int) -> str:
        return f"{self.split}-{index:06d}"

    def __getitem__(self, index: int) -> Sample:
        index = range(self.count)[index]
        choices = _SPLITS[self.split]
        scene = choices[(index + 31 * self.seed) * _STRIDE % len(choices)]
        colour, shape, size, place, background = SCENES[scene]
        # A hash is faster to start than a generator, and the same in every NumPy release.
        jitter = hashlib.blake2b(
            f"{self.seed} {self.split} {index}".encode(), digest_size=6
        ).digest()

        # Only the colours are jittered: with shifted shapes, tiny models learn far more slowly.
        cells = silhouette(shape, SIZES[size], *anchor(place, SIZES[size]))
        spread = cell_of_pixel(self.size)
        mask = cells.take(spread, 0).take(spread, 1)
        channels = zip((*BACKGROUNDS[background], *COLOURS[colour]), jitter, strict=True)
        palette = bytes(value + n % (2 * _TINT + 1) - _TINT for value, n in channels)
        return Sample(
            key=self.key(index),
            load_image=partial(_paint, mask, palette),
            captions=(CAPTIONS[scene],),
            label=scene // _PER_CLASS,
            members={"mask": mask},
        )


def _paint(mask: np.ndarray, palette: bytes, min_side: int | None) -> Image.Image:
    return Image.fromarray(np.frombuffer(palette, dtype=np.uint8).reshape(2, 3).take(mask, 0))
