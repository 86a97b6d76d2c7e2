"""A picture as a condition: how it is made or read, and what it tells of its target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from gencore.data import Decoded, ImageTransform, Rendering, Sample, half_of, size_of
from gencore.pictures import premultiplied, to_picture, with_channels
from gencore.processes import upload
from gencore.settings import Size, as_size, sides

PARTNER = "condition_image"
"""A column of a batch and of a run's cache: uint8 (C, H, W), at the size of the target."""
_MOST_GAIN, _GAIN_OF_A_LIKENESS = 8.0, 1.5
_EDGE_BLUR = 1.0
_BLANK_IN_A_DRAWING = 0.8
_NO_DRAWS: Any = None  # a central crop needs no generator


@dataclass(frozen=True)
class Pair:
    """Recorded in the model, so that a condition is prepared as those of training were."""

    size: Size
    channels: int
    half: str | None = None
    """Where the condition was in the files, if they held both pictures."""
    made_by: str | None = None
    """gray, edges or downscale:N, if the condition is made from the target."""
    is_label_map: bool = False
    rendering: Mapping[str, Any] = field(default_factory=dict)
    mean: float = 0.0
    spread: float = 1.0
    """Of the conditions' levels. Small class numbers stay apart for the network."""
    mixing: Sequence[Sequence[float]] = ()
    """For each channel of the target, its best linear estimate from `for_network`'s channels."""
    gain: float = 1.0
    """Gives what that estimate misses the spread of the pictures."""

    @property
    def factor(self) -> int:
        return int((self.made_by or "").partition(":")[2] or 1)

    @property
    def shows_in_samples(self) -> bool:
        """Whether a sample may be the user's own picture again, only in colour or sharper."""
        return not self.is_label_map or self.gain > _GAIN_OF_A_LIKENESS

    def read(self, condition: Sample, crop: ImageTransform) -> np.ndarray:
        """Cut as `crop` cuts its target."""
        resample = "nearest" if self.is_label_map else crop.resample
        crop = replace(crop, channels=self.channels, resample=resample)
        return crop(replace(condition, rendering=Rendering.of(self.rendering)), _NO_DRAWS)["image"]

    def stretch(self, picture: Decoded) -> float:
        """Its aspect ratio over the model's."""
        (width, height), (rows, columns) = size_of(picture), sides(self.size)
        return width * rows / (height * columns)

    def without_target(self, picture: Decoded) -> Decoded:
        """The condition's half, if this is a whole pair as those of training were."""
        if self.half and self.stretch(picture) > 1.5:
            return half_of(lambda _: picture, self.half, None)
        return picture

    def given(self, picture: Decoded, crop: ImageTransform) -> np.ndarray:
        """From a user's condition, or from a picture to make it of."""
        (width, height), (rows, columns) = size_of(picture), sides(self.size)
        sample = Sample("", lambda _: picture, rendering=Rendering.of(self.rendering))
        if self.made_by is None:
            return self.read(sample, crop)
        if self.factor > 1 and min(width / columns, height / rows) < 1:
            crop = replace(crop, size=as_size(*self._small))
            return self._enlarged(to_picture(torch.from_numpy(crop(sample, _NO_DRAWS)["image"])))
        grey = np.asarray(sample.image(None, 1)) if self.made_by == "edges" else None
        if grey is None or np.mean(abs(grey - np.median(grey)) < 32) < _BLANK_IN_A_DRAWING:
            return self.made_from(crop(sample, _NO_DRAWS)["image"])
        from skimage.morphology import thin

        # In either colour, and however thin.
        ink = abs(self.read(sample, crop)[0] - np.median(grey))
        return thin(ink > ink.max() / 4)[None] * np.uint8(255)

    def made_from(self, target: np.ndarray) -> np.ndarray:
        picture = torch.from_numpy(target)[None]
        if self.factor > 1:
            small = to_picture(picture[0]).resize(self._small[::-1], Image.Resampling.BICUBIC)
            return self._enlarged(small)
        grey = with_channels(picture, 1)[0].numpy()
        if self.made_by == "gray":
            return grey
        from skimage.feature import canny

        return canny(grey[0], _EDGE_BLUR, mode="nearest")[None] * np.uint8(255)

    @property
    def _small(self) -> tuple[int, int]:
        height, width = (max(1, round(side / self.factor)) for side in sides(self.size))
        return height, width

    def _enlarged(self, small: Image.Image) -> np.ndarray:
        large = small.resize(sides(self.size)[::-1], Image.Resampling.BICUBIC)
        return np.atleast_3d(np.array(large)).transpose(2, 0, 1)

    def for_network(self, pictures: Tensor) -> Tensor:
        """uint8 (B, C, H, W), standardised. A last channel of ones tells it from no condition."""
        levels = 255 * premultiplied(pictures / 255)
        return F.pad((levels - self.mean) / self.spread, (0, 0, 0, 0, 0, 1), value=1.0)

    def estimate(self, condition: Tensor) -> Tensor | float:
        """What the condition alone tells of each pixel. The network draws only the rest."""
        if not self.mixing:
            return 0.0
        mixing = upload(torch.tensor(self.mixing), condition.device)
        return (mixing[:, :, None, None] * condition[:, None]).sum(2)

    def rest(self, latents: Tensor, condition: Tensor) -> Tensor:
        """What the network learns to draw of `latents`."""
        return (latents - self.estimate(condition)) * self.gain

    def fitted(self, pictures: Tensor, targets: Tensor | None) -> Self:
        """With the numbers that suit these conditions, and their `targets` if those are pixels."""
        levels = pictures.double()
        mean, spread = float(levels.mean()), float(levels.std().clamp(min=0.1))
        pair = replace(self, mean=round(mean, 4), spread=round(spread, 4))
        if targets is None:
            return pair
        both = pair.for_network(pictures), targets
        x, y = (one.double().transpose(0, 1).flatten(1) for one in both)
        mixing = y @ x.T @ torch.linalg.pinv(x @ x.T, rtol=1e-4)
        gain = float(y.std() / (y - mixing @ x).std().clamp(min=1e-6))
        gain = min(max(gain, 1), _MOST_GAIN)
        return replace(pair, mixing=mixing.round(decimals=4).tolist(), gain=round(gain, 2))


def are_label_maps(pictures: np.ndarray) -> bool:
    """Whether uint8 (N, C, H, W) are areas in few colours, unlike photographs and drawings."""
    levels, bins = pictures.astype(int) - pictures.min(), 128 if pictures.shape[1] == 1 else 16
    coarse = levels * bins // (levels.max() + 1)  # which leaves room for a JPEG's noise
    colours = np.einsum("nchw,c->nhw", coarse, bins ** np.arange(pictures.shape[1]))
    counts = np.bincount(colours.ravel())
    drawn = colours != counts.argmax()
    inner = drawn[:, 1:-1, 1:-1] & drawn[:, :-2, :-2] & drawn[:, 2:, 2:]
    inner &= drawn[:, :-2, 2:] & drawn[:, 2:, :-2]
    is_flat = (pictures[..., 1:] == pictures[..., :-1]).all(1) & drawn[..., 1:]
    has_few = np.sort(counts)[-13:-1].sum() > 0.4 * drawn.sum() or is_flat.sum() > 0.6 * drawn.sum()
    return bool(has_few and inner.sum() > 0.2 * drawn.sum())
