"""Image tensors as pictures for people: grids, with a line of text above each row."""

import io
import json
import math
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import pymupdf_fonts
import torch
from PIL import Image, ImageDraw, ImageFont

from gencore.files import write_text
from gencore.picture_files import CAPTIONS, save_picture

Font = ImageFont.FreeTypeFont
__all__ = [
    *("grid", "save_grid", "save_image", "save_picture", "to_picture", "to_uint8"),
    *("premultiplied", "straight", "with_channels", "with_headroom"),
]

_GAP = 2
_HEADROOM, _ALPHA_MARGIN = 0.2, 0.25
_MIN_TILE = 64
_LINE_HEIGHT, _LEAST_TEXT_WIDTH = 15, 192


def drawable(text: str, size: int) -> tuple[str, Font]:
    """The text on one line, and a font for it: FiraGO, or for Chinese, say, one of this machine's.

    A letter that neither has is spelt as its code, so that no two captions look alike.
    """
    text, font = " ".join(text.split()), _font(None, size)
    if (missing := _missing(text, font)) and (finder := shutil.which("fc-match")):
        pattern = ":charset=" + " ".join(f"{ord(letter):x}" for letter in set(text))
        path = subprocess.run([finder, "-f", "%{file}", pattern], capture_output=True).stdout
        if path.lower().endswith((b".ttf", b".otf", b".ttc")) and b"emoji" not in path.lower():
            font = min(font, _font(path, size), key=lambda one: len(_missing(text, one)))
            missing = _missing(text, font)
    return "".join(ascii(letter)[1:-1] if letter in missing else letter for letter in text), font


@cache
def _font(path: bytes | None, size: int) -> Font:
    return ImageFont.truetype(path or io.BytesIO(pymupdf_fonts.myfont("figo")), size)


def _missing(text: str, font: Font) -> set[str]:
    box = bytes(font.getmask("\U0010ffff"))  # what a font draws for a letter that it lacks
    return {one for one in set(text) if not one.isascii() and bytes(font.getmask(one)) == box}


def to_uint8(images: torch.Tensor) -> torch.Tensor:
    """Floats in [0, 1] rounded to bytes; bytes as they are."""
    if images.dtype == torch.uint8:
        return images
    return (images.float().nan_to_num().clamp(0, 1) * 255).round().to(torch.uint8)


def with_channels(images: torch.Tensor, channels: int) -> torch.Tensor:
    """(B, C, H, W) images, uint8 or in [0, 1], as grey, RGB or RGBA.

    Transparency is flattened onto mid-grey, on which both white and black shapes show.
    """
    if images.shape[1] == channels:
        return images
    x = images / 255 if images.dtype == torch.uint8 else images
    x = premultiplied(x)[:, :3].expand(-1, 3, -1, -1)
    if channels == 1:
        x = 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]
    elif channels == 4:
        x = torch.cat([x, torch.ones_like(x[:, :1])], dim=1)
    return to_uint8(x) if images.dtype == torch.uint8 else x


def premultiplied(images: torch.Tensor) -> torch.Tensor:
    """RGBA images in [0, 1] as a model learns them. Other images stay as they are.

    Colours fade to mid-grey with their alpha, so hidden ones do not count and edges get no fringe.
    Partial alphas keep clear of 0 and 1, so that a small error leaves a pixel clear or opaque.
    """
    if images.shape[1] != 4:
        return images
    colours, alpha = images.split(3, dim=1)
    partial = _ALPHA_MARGIN + (1 - 2 * _ALPHA_MARGIN) * alpha
    kept_clear = torch.where((alpha > 0) & (alpha < 1), partial, alpha)
    return torch.cat([0.5 + (colours - 0.5) * alpha, kept_clear], dim=1)


def straight(images: torch.Tensor) -> torch.Tensor:
    """The inverse of `premultiplied`, as a PNG holds it. Clear pixels are black."""
    if images.shape[1] != 4:
        return images
    colours, alpha = images.split(3, dim=1)
    alpha = ((alpha - _ALPHA_MARGIN) / (1 - 2 * _ALPHA_MARGIN)).clamp(0, 1)
    colours = (0.5 + (colours - 0.5) / alpha.clamp(min=1 / 255)).clamp(0, 1)
    return torch.cat([colours * (alpha > 0.5 / 255), alpha], dim=1)


def with_headroom(signed: torch.Tensor) -> torch.Tensor:
    """Pixels in [−1, 1], with the two ends moved outwards.

    Samples are clamped to that range, so a small error then leaves a white ground white.
    """
    return signed * (1 + _HEADROOM * (signed.abs() == 1))


def to_picture(image: torch.Tensor) -> Image.Image:
    """One [1, 3 or 4, H, W] tensor as a picture in mode L, RGB or RGBA."""
    return Image.fromarray(to_uint8(image.detach().cpu()).permute(1, 2, 0).squeeze(2).numpy())


def grid(
    images: torch.Tensor,
    *,
    columns: int | None = None,
    row_labels: Sequence[str] = (),
    column_labels: Sequence[str] = (),
) -> Image.Image:
    """[N, C, H, W] images in rows. Small ones are enlarged by a whole factor, without smoothing."""
    count, channels, height, width = images.shape
    columns = columns or math.ceil(math.sqrt(count))
    zoom = max(1, _MIN_TILE // max(height, width))
    tile = (width * zoom, height * zoom)
    above, top = _LINE_HEIGHT * bool(row_labels), _LINE_HEIGHT * bool(column_labels)
    step_x, step_y = tile[0] + _GAP, above + tile[1] + _GAP
    inner = max(columns * step_x, _LEAST_TEXT_WIDTH * bool(row_labels))
    size = (inner + _GAP, top + math.ceil(count / columns) * step_y + _GAP)
    canvas = Image.new({1: "L", 3: "RGB", 4: "RGBA"}[channels], size, "white")
    for index, image in enumerate(images):
        row, column = divmod(index, columns)
        picture = to_picture(image).resize(tile, Image.Resampling.NEAREST)
        canvas.paste(picture, (_GAP + column * step_x, top + above + _GAP + row * step_y))
    for row, label in enumerate(row_labels):
        _write(canvas, label, (_GAP, top + row * step_y + 1), inner - _GAP, 12)
    for column, label in enumerate(column_labels):
        _write(canvas, label, (_GAP + column * step_x, 2), tile[0], 9)
    if row_labels:  # the drawn ones are cut short
        canvas.info[CAPTIONS] = json.dumps([label[:1000] for label in row_labels])
    return canvas


def _write(canvas: Image.Image, text: str, corner: tuple[int, int], width: int, size: int) -> None:
    text, font = drawable(text[: width // 2], size)
    while len(text) > 1 and font.getlength(text) > width:
        text = text[:-2] + "…"
    ImageDraw.Draw(canvas).text(corner, text, "black", font)


def save_grid(
    images: torch.Tensor, path: Path, labels: Sequence[str] = (), *, framed: bool = True
) -> None:
    """(N, C, H, W) images in a square or, given several `labels`, in an equal row for each.

    Unless `framed`, a single image is saved as it is.
    """
    if len(images) == 1 and not framed:
        save_image(images[0], path)
    elif len(labels) > 1:
        save_picture(grid(images, columns=len(images) // len(labels), row_labels=labels), path)
    else:
        save_picture(grid(images), path)


def save_image(image: torch.Tensor, path: Path, caption: str | None = None) -> None:
    """One (C, H, W) image of a folder, with its caption in a .txt file beside it."""
    picture = to_picture(image)
    picture.info |= {} if caption is None else {CAPTIONS: json.dumps([caption])}
    save_picture(picture, path)
    if caption is not None:
        write_text(path.with_suffix(".txt"), f"{caption}\n")
