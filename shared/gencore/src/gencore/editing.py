"""`--init-image`, `--strength` and `--mask`: redrawing a picture, or inpainting a part of it.

Redrawing is SDEdit (Meng et al., 2022): the sampler joins in part of the way, at a noisy copy.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from gencore.console import warn
from gencore.data import BadSample, Rendering, read_image
from gencore.data.rendering import Decoded
from gencore.errors import UserError
from gencore.pictures import to_picture

__all__ = ["Edit", "Picture", "as_tensor", "finished", "named_pictures", "open_picture"]

Picture = str | Path | Image.Image

_MAX_PIXELS_IN_GRID = 250_000_000


@dataclass(frozen=True)
class Edit:
    decoded: Decoded
    mask: Image.Image | None
    """Of the picture's size: 255 where it is to be repainted, and 0 elsewhere."""
    strength: float
    is_strength_given: bool
    rendering: Rendering = Rendering()  # noqa: RUF009 (frozen)
    channels: int = 3

    @cached_property
    def picture(self) -> Image.Image:
        return self.rendering(self.decoded, self.channels)

    def seen_by(self, rendering: Rendering, channels: int) -> Self:
        """For a model that read its training pictures so, and draws these channels."""
        return replace(self, rendering=rendering, channels=channels)

    @classmethod
    def open(
        cls,
        image: Picture | Self | None,
        mask_name: Picture | None,
        strength: float | None,
        shown: int = 1,
    ) -> Self | None:
        """None without an `image`. `shown` results are to stand in one grid."""
        if isinstance(image, Edit):
            return image
        if not 0 <= (strength or 0) <= 1:
            raise UserError(f"`strength` must be from 0 to 1, not {strength}.")
        if image is None:
            if mask_name is not None or strength is not None:
                raise UserError("--mask and --strength need --init-image, the picture to change.")
            return None
        picture = Rendering()(decoded := _read(image))
        mask = None if mask_name is None else _open_mask(mask_name, picture.size)
        if mask and shown * picture.width * picture.height > _MAX_PIXELS_IN_GRID:
            raise UserError(
                f"{shown} pictures of {picture.width} × {picture.height} are too large for a grid. "
                "Give a folder as --out, or lower --num."
            )
        usual = 1 if mask else 2 / 3
        return cls(decoded, mask, usual if strength is None else strength, strength is not None)

    def pixels(self, height: int, width: int) -> Tensor:
        """uint8 (1, C, height, width). For inpainting none is cropped away, as the mask may be."""
        scale = Image.Image.resize if self.mask else ImageOps.fit
        return as_tensor(scale(self.picture, (width, height), self._resampling))[None]

    @property
    def _resampling(self) -> Image.Resampling:
        return Image.Resampling.BOX if self.rendering.pixel_art else Image.Resampling.LANCZOS

    def region(self, rows: int, columns: int, stride: int = 1) -> Tensor:
        """bool (1, 1, H, W): the pixels, or the squares of `stride` of them, under the mask."""
        white = torch.tensor(np.asarray(self.mask or [[255]])).float()
        pixels = F.adaptive_max_pool2d(white[None, None], (rows, columns))
        return F.max_pool2d(pixels, stride, ceil_mode=True) > 0

    def skipped_steps(self, steps: int) -> int:
        return round(steps * (1 - self.strength))

    def finish(self, image: Tensor) -> Tensor:
        """A sample (C, H, W) as it is saved: with a mask, pasted into the picture at its size."""
        if self.mask is None:
            return image
        drawn = to_picture(image).resize(self.picture.size, self._resampling)
        return as_tensor(Image.composite(drawn, self.picture, self.mask))


def finished(images: Tensor, edit: Edit | None, pil: bool) -> Any:
    """What `generate` returns for uint8 images: each pasted into its picture, as PIL if asked."""
    images = torch.stack([edit.finish(image) for image in images]) if edit else images
    return list(map(to_picture, images)) if pil else images


def open_picture(name: Picture, rendering: Rendering | None = None) -> Image.Image:
    """Upright RGB, with transparency on white, or as a model's `rendering` has it."""
    return (rendering or Rendering())(_read(name))


def named_pictures(given: Picture | Sequence[Picture] | Tensor) -> Iterator[tuple[str, Decoded]]:
    """Each picture of files, folders, PIL images or (N, C, H, W), with its name in its folder."""
    if isinstance(given, Tensor):
        if given.ndim not in (3, 4) or given.shape[-3] not in (1, 3, 4):
            raise UserError(f"Pictures must have the shape (N, C, H, W), not {tuple(given.shape)}.")
        given = [*map(to_picture, given.view(-1, *given.shape[-3:]))]
    for place, one in enumerate([given] if isinstance(given, Picture) else given):
        if isinstance(one, Image.Image):
            yield str(place), one
        elif not (path := Path(one).expanduser()).is_dir():
            yield path.name, _read(one)
        else:
            from gencore.data.formats.file_lists import is_image, walk

            if not (names := sorted(filter(is_image, walk(path)))):
                raise UserError(f"{one} holds no pictures.")
            yield from ((name, _read(path / name)) for name in names)


def _read(name: Picture) -> Decoded:
    try:
        return name if isinstance(name, Image.Image) else read_image(Path(name).expanduser())
    except BadSample as error:
        raise UserError(f"Cannot use the picture {name}: {error}.") from None


def as_tensor(picture: Image.Image) -> Tensor:
    """uint8 (C, H, W)."""
    return torch.tensor(np.atleast_3d(np.asarray(picture))).permute(2, 0, 1)


def _open_mask(name: Picture, size: tuple[int, int]) -> Image.Image:
    drawn = open_picture(name)
    if abs(drawn.width * size[1] / (drawn.height * size[0]) - 1) > 0.02:
        raise UserError(
            f"The mask is {drawn.width} × {drawn.height}, but the image {size[0]} × {size[1]}. "
            "Give a mask of the image's shape."
        )
    grey = drawn.convert("L").resize(size, Image.Resampling.BILINEAR)
    mask = grey.point(lambda level: 255 * (level > 127))
    darkest, brightest = mask.getextrema()
    if not brightest:
        raise UserError(f"{name} has no white area. Paint white what is to be repainted.")
    if darkest:
        warn(f"{name} is white or transparent everywhere, so the whole picture is repainted.")
    return mask
