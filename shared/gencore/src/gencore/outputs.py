"""What `--out` of the sampling commands means: a grid, an array, or a folder of pictures."""

import json
import mimetypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image
from torch import Tensor

from gencore.errors import UserError
from gencore.files import replacing, write_text
from gencore.overwriting import ARRAY_MARK
from gencore.picture_files import CAPTIONS
from gencore.pictures import grid, save_picture, to_picture

__all__ = ["output_kind", "save_array", "save_grid", "save_image"]

_GRID_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")
_MAX_IN_GRID = 1024


def output_kind(
    out: str, count: int = 1, *, arrays: bool = False
) -> Literal["grid", "array", "folder"]:
    """By the name, before any of `count` samples is drawn. `arrays` allows a .npy file."""
    path = Path(out).expanduser()
    suffix = "" if path.is_dir() or out.endswith(os.sep) else path.suffix.lower()
    if suffix in _GRID_SUFFIXES and count > _MAX_IN_GRID:
        raise UserError(f"A grid holds at most {_MAX_IN_GRID} images. Give a folder as --out.")
    if suffix in _GRID_SUFFIXES:
        return "grid"
    if suffix == ".npy" and arrays:
        return "array"
    # Any other suffix is part of a folder's name, as in eta0.5.
    if suffix in (".npy", *Image.registered_extensions(), *mimetypes.types_map):
        endings = ".png, .jpg, .webp or .npy" if arrays else ".png, .jpg or .webp"
        raise UserError(f"--out {out} must end in {endings}, or be a folder.")
    return "folder"


def save_grid(
    images: Tensor, path: Path, labels: Sequence[str] = (), *, framed: bool = True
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


def save_image(image: Tensor, path: Path, caption: str | None = None) -> None:
    """One (C, H, W) image of a folder, with its caption in a .txt file beside it."""
    picture = to_picture(image)
    picture.info |= {} if caption is None else {CAPTIONS: json.dumps([caption])}
    save_picture(picture, path)
    if caption is not None:
        write_text(path.with_suffix(".txt"), f"{caption}\n")


def save_array(array: Tensor, path: Path) -> None:
    with replacing(path) as aside, aside.open("wb") as file:
        np.save(file, array.cpu().numpy())
        np.save(file, np.array(ARRAY_MARK))
