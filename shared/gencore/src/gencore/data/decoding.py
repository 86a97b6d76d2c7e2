"""Reading an image's file with all its bits and bands: by Pillow, or where that loses some, not."""

import io
import warnings
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from gencore.data.rendering import UNREAD, Decoded, Deep, Rendering
from gencore.data.source import BadSample

MAX_PIXELS = 128_000_000
FULL_SIDES = "gencore full sides"
"""The key in a picture's `info` for the sides of its file, if it was decoded at a smaller size."""
# Pillow knows more formats, but hands some of them (EPS) to an interpreter.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")
_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIC_MARKS = (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf")
_TOO_LARGE = f"the image has more than {MAX_PIXELS:,} pixels"


def decode_image(file: bytes | Path, min_side: int | None = None) -> Image.Image:
    """One picture on its own as upright RGB, with transparency on white. Raises `BadSample`."""
    return Rendering()(read_image(file, min_side))


def read_image(file: bytes | Path, min_side: int | None = None) -> Decoded:
    """The file's first picture, for a `Rendering`. Raises `BadSample`.

    A JPEG may be decoded at a half, a quarter or an eighth of its size, down to `min_side`.
    """
    try:
        with (
            io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb") as stream,
            warnings.catch_warnings(action="ignore"),
        ):
            return _read(stream, min_side)
    except BadSample:
        raise
    except Exception as error:  # Decoders raise almost any type on damaged files.
        reason = getattr(error, "strerror", None) or error
        raise BadSample(f"the image cannot be read: {reason}") from error


def _read(stream: IO[bytes], min_side: int | None) -> Decoded:
    if not (head := stream.read(26)):
        raise BadSample("the image file is empty")
    stream.seek(0)
    if head.startswith(_TIFF_MARKS):
        return _read_tiff(stream)
    image = _open(stream, head)
    # The further pictures of an MPO, as phones write it, are previews and maps of depth.
    if getattr(image, "is_animated", False) and image.format != "MPO":
        image.info[UNREAD] = "several frames"
    if image.format == "PNG" and head[24] == 16 and head[25]:  # 16 bits, and not only grey
        import imagecodecs

        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        stream.seek(0)
        return Deep(imagecodecs.png_decode(stream.read()), image.info, orientation)
    sides = image.size
    if min_side is not None and image.draft(None, (min_side, min_side)) and image.size != sides:
        image.info[FULL_SIDES] = sides
    return _upright(image)


def _open(stream: IO[bytes], head: bytes = b"") -> Image.Image:
    Image.init()
    try:
        image = Image.open(stream, formats=[name for name in _FORMATS if name in Image.OPEN])
    except Image.DecompressionBombError:
        raise BadSample(_TOO_LARGE) from None
    except UnidentifiedImageError:
        if not head[4:].startswith(_HEIC_MARKS):
            raise BadSample("it is not an image in a known format") from None
        from pillow_heif import HeifImageFile

        stream.seek(0)
        image = HeifImageFile(stream)
    if image.width * image.height > MAX_PIXELS:
        raise BadSample(_TOO_LARGE)
    return image


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    with suppress(Exception):  # Damaged EXIF data is common, and the pixels are still good.
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _read_tiff(stream: IO[bytes]) -> Decoded:
    from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile

    with TiffFile(stream) as tiff:
        pages: Any = tiff.pages
        page = pages.first
        if page.size > 4 * MAX_PIXELS or page.imagewidth * page.imagelength > MAX_PIXELS:
            raise BadSample(_TOO_LARGE)
        is_grey = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
        is_direct = is_grey or page.photometric == PHOTOMETRIC.RGB
        has_alpha = any(kind != EXTRASAMPLE.UNSPECIFIED for kind in page.extrasamples[:1])
        bands = (1 if is_grey else 3) + has_alpha
        info: dict[Any, Any] = {"icc_profile": page.iccprofile}
        if is_direct and page.samplesperpixel > bands:
            info[UNREAD] = f"{page.samplesperpixel} bands"
        is_for_pillow = not is_direct or (page.dtype in (bool, np.uint8) and UNREAD not in info)
        if page.imagedepth > 1 or any(not other.subfiletype & 5 for other in pages[1:]):
            info[UNREAD] = "several pages"  # that are neither previews nor masks
        if is_for_pillow:
            stream.seek(0)
            image = _upright(_open(stream))
            image.info |= info
            return image
        planes = page.asarray(squeeze=False)[:, 0]  # (bands, H, W, 1) or (1, H, W, bands)
        values = np.concatenate(planes, axis=2)[..., :bands]
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            values[..., 0] = -values[..., 0] if values.dtype.kind == "f" else ~values[..., 0]
        return Deep(values, info, int(page.tags.valueof("Orientation", 1)))
