"""Decoding pictures as a viewer would show them, and cutting them to squares."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from gencore.data.source import BadSample, Sample
from gencore.errors import UserError

MAX_PIXELS = 128_000_000
# Pillow knows more formats, but hands some of them (EPS) to an interpreter.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")


def decode_image(file: bytes | Path, min_side: int | None = None) -> Image.Image:
    """Decode to upright RGB, with transparency on white. Raises `BadSample`.

    A JPEG may be decoded at a half, a quarter or an eighth of its size, down to `min_side`.
    """
    try:
        with open_image(file) as image:
            if min_side is not None:
                image.draft(None, (min_side, min_side))
            image.load()
            with suppress(Exception):  # Damaged EXIF data is common, and the pixels are still good.
                ImageOps.exif_transpose(image, in_place=True)
            return to_rgb(image)
    except BadSample:
        raise
    except Exception as error:  # Pillow's decoders raise almost any type on damaged files.
        reason = getattr(error, "strerror", None) or error
        raise BadSample(f"the image cannot be read: {reason}") from error


@contextmanager
def open_image(file: bytes | Path) -> Iterator[Image.Image]:
    """An image of which only the header has been read."""
    with (
        io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb") as stream,
        warnings.catch_warnings(action="ignore"),
    ):
        yield _open(stream)


def _open(stream: io.BufferedIOBase) -> Image.Image:
    head = stream.read(12)
    if not head:
        raise BadSample("the image file is empty")
    too_large = f"the image has more than {MAX_PIXELS:,} pixels"
    Image.init()
    try:
        image = Image.open(stream, formats=[name for name in _FORMATS if name in Image.OPEN])  # type: ignore[arg-type]
    except Image.DecompressionBombError:
        raise BadSample(too_large) from None
    except UnidentifiedImageError:
        if head[4:] in (b"ftypheic", b"ftypheix", b"ftypmif1"):
            raise BadSample("HEIC images cannot be read; convert it to JPEG") from None
        raise BadSample("it is not an image in a known format") from None
    if image.width * image.height > MAX_PIXELS:
        raise BadSample(too_large)
    return image


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow's own conversion clips these at 255 instead of scaling them.
        levels = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if image.mode != "F" else 1 if levels.max() <= 1 else 255
        image = Image.fromarray((levels * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _resampling(name: str) -> Image.Resampling:
    if name.upper() not in Image.Resampling.__members__:
        known = ", ".join(sorted(Image.Resampling.__members__)).lower()
        raise UserError(f"There is no resampling filter {name!r}. Choose from {known}.")
    return Image.Resampling[name.upper()]


def square_image(
    image: Image.Image,
    size: int,
    *,
    rng: np.random.Generator | None = None,
    resample: str = "bicubic",
    crop_step: int = 1,
    fast: bool = False,
) -> np.ndarray:
    """Scale the short side to `size` and crop, to uint8 (3, size, size).

    The crop is central without `rng`, and with it at a random multiple of `crop_step`.
    `fast` allows torch's resize, which rounds a little differently.
    """
    short = min(image.size)
    width, height = (side * size // short for side in image.size)
    # Sizes and the centre are rounded as by torchvision's Resize and CenterCrop.
    left, top = (
        round(spare / 2) if rng is None else int(rng.integers(spare // crop_step + 1)) * crop_step
        for spare in (width - size, height - size)
    )
    if max(width, height) <= 8 * size:
        scaled = _resized(image, width, height, resample, fast)
        pixels = scaled[top : top + size, left : left + size]
    else:  # A thin strip could grow to gigabytes if it were scaled whole.
        x, y = image.width / width, image.height / height
        right, bottom = min((left + size) * x, image.width), min((top + size) * y, image.height)
        box = (left * x, top * y, right, bottom)
        pixels = np.asarray(to_rgb(image.resize((size, size), _resampling(resample), box)))
    return pixels.transpose(2, 0, 1).copy()


def _resized(image: Image.Image, width: int, height: int, resample: str, fast: bool) -> np.ndarray:
    """uint8 (height, width, 3)."""
    if fast and resample in ("bilinear", "bicubic") and image.mode == "RGB":
        import torch

        # Only there does torch have its vectorised port of Pillow's filters.
        if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
            pixels = torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)
            scale = torch.nn.functional.interpolate
            scaled = scale(pixels, (height, width), mode=resample, antialias=True)
            return scaled[0].permute(1, 2, 0).numpy()
    return np.asarray(to_rgb(image.resize((width, height), _resampling(resample))))


@dataclass(frozen=True)
class ImageTransform:
    """Turns a sample into "image", uint8 (3, size, size), and if asked "caption" and "label"."""

    size: int
    random_crop: bool = False
    flip: bool = False
    resample: str = "bicubic"
    captions: bool = False
    labels: bool = False
    crop_step: int = 1
    squash: bool = field(default=False, kw_only=True, repr=False)
    """Resize the whole image to the square, for an encoder that `squashes`."""

    def __post_init__(self) -> None:
        if self.size < 1:
            raise UserError(f"The image size must be at least 1, not {self.size}.")
        _resampling(self.resample)

    def __call__(self, sample: Sample, rng: np.random.Generator) -> dict[str, Any]:
        # Twice the size leaves the antialiasing to the filter, not to the JPEG decoder.
        image = sample.image(2 * self.size)
        if self.squash:
            image = image.resize((self.size, self.size), _resampling(self.resample))
        crop_rng = rng if self.random_crop else None
        pixels = square_image(
            image,
            self.size,
            rng=crop_rng,
            resample=self.resample,
            crop_step=self.crop_step,
            fast=sample.fast,
        )
        if self.flip and rng.random() < 0.5:
            pixels = pixels[:, :, ::-1].copy()
        item: dict[str, Any] = {"image": pixels}
        if self.captions:
            if not sample.captions:
                raise BadSample("it has no caption")
            item["caption"] = sample.captions[rng.integers(len(sample.captions))]
        if self.labels:
            if sample.label is None:
                raise BadSample("it has no label")
            item["label"] = sample.label
        return item
