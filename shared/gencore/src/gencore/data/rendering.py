"""From a picture as its file holds it to the 8-bit sRGB pixels that a viewer would show."""

import io
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from gencore.settings.data_options import DataOptions

UNREAD = "gencore unread"
"""The key in a picture's `info` that tells what else its file holds, such as "several frames"."""
GROUNDS = {"white": 255, "black": 0, "grey": 128}


class Deep(NamedTuple):
    """A picture whose numbers are not bytes. Pillow has no modes for most of these."""

    values: np.ndarray
    """(H, W, bands): grey or RGB, and then any alpha."""
    info: Mapping[Any, Any]
    orientation: int = 1

    @property
    def colours(self) -> np.ndarray:
        return self.values[..., : 3 if self.values.shape[2] > 2 else 1]


Decoded = Image.Image | Deep


def as_deep(picture: Decoded) -> Deep | None:
    if isinstance(picture, Deep):
        return picture
    is_deep = picture.mode == "F" or picture.mode.startswith("I")
    return Deep(np.asarray(picture)[..., None], picture.info) if is_deep else None


def size_of(picture: Decoded) -> tuple[int, ...]:
    """Its width and height."""
    return picture.values.shape[1::-1] if isinstance(picture, Deep) else picture.size


def half_of(load: Callable[[None], Decoded], side: str, _min_side: int | None) -> Decoded:
    """The left or right half of a picture, as a `Sample` loads it."""
    width, height = size_of(picture := load(None))
    left = 0 if side == "left" else width - width // 2
    if isinstance(picture, Deep):
        return picture._replace(values=picture.values[:, left : left + width // 2])
    return picture.crop((left, 0, left + width // 2, height))


@dataclass(frozen=True)
class Rendering:
    """The same for all pictures of a set. `DataOptions` explains the fields."""

    levels: tuple[float, float] | None = None
    ground: str = "white"
    pixel_art: bool = False
    pure_ground: bool = False
    first_picture: bool = False
    plain_images: bool = False

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """From those of the data's `options` that are set."""
        names = [field.name for field in fields(cls)]
        given = {name: options[name] for name in names if options.get(name) is not None}
        if "levels" in given:  # JSON has them as a list
            given["levels"] = tuple(given["levels"])
        return cls(**given)

    def applied_to(self, options: DataOptions) -> DataOptions:
        """Options that read other pictures in this way, except where they say otherwise."""
        given = {key for key, value in vars(options).items() if value != getattr(DataOptions, key)}
        return replace(options, **{k: v for k, v in vars(self).items() if k not in given})

    def __call__(self, picture: Decoded, channels: int = 3) -> Image.Image:
        """The picture in mode L, RGB or RGBA, for 1, 3 or 4 `channels`."""
        deep, info = as_deep(picture), picture.info
        image: Any = picture if deep is None else self._in_bytes(deep)
        alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
        image = _in_rgb(image, {} if self.plain_images else info)
        if channels == 4:
            return Image.merge("RGBA", [*image.split(), alpha or Image.new("L", image.size, 255)])
        if alpha is not None:
            ground = Image.new("RGBA", image.size, (GROUNDS[self.ground],) * 3)
            image = Image.alpha_composite(ground, Image.merge("RGBA", [*image.split(), alpha]))
        mode = "L" if channels == 1 else "RGB"
        return image if image.mode == mode else image.convert(mode)

    def _in_bytes(self, deep: Deep) -> Image.Image:
        values, colours = deep.values, deep.colours
        full = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
        if self.plain_images and values.dtype == np.uint16 and values.shape[2] > 1:
            scaled = values >> 8  # as Pillow reads them
        else:
            low, high = self.levels or self._own_levels(colours)
            precise = np.float32 if self.plain_images else np.float64
            scaled = (np.nan_to_num(colours.astype(precise), nan=low) - low) * (255 / (high - low))
            alpha = np.nan_to_num(values[..., colours.shape[2] :]) * (255 / full)
            scaled = np.dstack([scaled, alpha]).round().clip(0, 255)
        image = Image.fromarray((scaled if scaled.shape[2] > 1 else scaled[..., 0]).astype("u1"))
        image.getexif()[ExifTags.Base.Orientation] = deep.orientation
        ImageOps.exif_transpose(image, in_place=True)
        return image

    def _own_levels(self, colours: np.ndarray) -> tuple[float, float]:
        if not self.plain_images:
            return fitting_levels(extent(colours)[None])
        return 0, 65535 if colours.dtype.kind != "f" else 1 if np.nanmax(colours) <= 1 else 255


def extent(values: np.ndarray) -> np.ndarray:
    """The least and greatest value, and between them the same two without strays.

    Each distinct value counts once, so a code for "no data" is one stray, however common it is.
    """
    distinct = np.unique(values[np.isfinite(values)]).astype(float)
    shares = 0, 0.005, 0.995, 1
    return np.quantile(distinct, shares, method="nearest") if len(distinct) else np.full(4, np.nan)


def fitting_levels(extents: np.ndarray) -> tuple[float, float]:
    """Black and white for pictures with these `extent`s (N, 4).

    That is a customary range, such as that of 12 bits, if they fill half of it, or else their own.
    """
    extents = extents[~np.isnan(extents[:, 0])]
    if not len(extents):
        return 0.0, 1.0
    (least, low), (high, most) = extents[:, :2].min(0), extents[:, 2:].max(0)
    if most - least <= 2 * (high - low):
        low, high = least, most
    customary = [(0, 1), (-1, 1), *((0, 2**bits - 1) for bits in (8, 10, 12, 14, 16))]
    for black, white in customary:
        if black <= low and high <= white and (high == low or 2 * (high - low) >= white - black):
            return float(black), float(white)
    return float(low), float(high if high > low else low + abs(low))


def _in_rgb(image: Image.Image, info: Mapping[Any, Any]) -> Image.Image:
    """RGB, with the colour profile or the gamma in `info` applied."""
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    profile, gamma = info.get("icc_profile"), info.get("gamma") or 1 / 2.2
    if image.has_transparency_data:
        image = image.convert("RGBA")
    if profile and (transform := _to_srgb(profile, mode)):
        return transform.apply(image.convert(mode))
    image = image if image.mode == "RGB" else image.convert("RGB")
    if profile or "srgb" in info or abs(gamma * 2.2 - 1) < 0.1:
        return image
    return image.point(lambda level: round(255 * (level / 255) ** (1 / (2.2 * gamma))))


@lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, and for a profile that a viewer would pass over as damaged or unfit."""
    with suppress(ImageCms.PyCMSError, OSError):
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not ImageCms.getProfileDescription(own).startswith("sRGB"):
            return ImageCms.buildTransform(own, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None
