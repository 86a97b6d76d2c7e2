"""Pictures on disk. A PNG keeps its rows' captions as text. Imports no torch."""

import json
from pathlib import Path
from typing import Any

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from gencore.errors import UserError
from gencore.files import replacing

CAPTIONS = "gencore captions"
"""The key in a picture's `info`, for a JSON list."""
SHAREABLE = "gencore shareable"
"""The key that marks a picture with none of the user's pictures or captions in it."""
_MODE = "gencore mode"
_MAX_LETTERS = 500_000  # Pillow refuses to open a PNG with over 1 MB in a text chunk


def save_picture(picture: Image.Image, path: Path) -> None:
    file_format = Image.registered_extensions().get(path.suffix.lower())
    if file_format not in ("PNG", "JPEG", "WEBP", "BMP", "TIFF"):
        raise UserError(f"Cannot write a picture to {path}. End its name in .png, .jpg or .webp.")
    if picture.mode == "RGBA" and file_format in ("JPEG", "BMP"):
        raise UserError(f"{path} could not keep the transparency. End its name in .png or .webp.")
    texts = PngInfo()
    texts.add_text("Software", "gencore")
    for key in (CAPTIONS, SHAREABLE):
        if 0 < len(picture.info.get(key, "")) < _MAX_LETTERS:
            texts.add_text(key, picture.info[key])
    with replacing(path) as aside:
        picture.save(aside, file_format, pnginfo=texts)


def read_captions(path: Path) -> list[str]:
    try:
        return [str(caption) for caption in json.loads(_texts(path).get(CAPTIONS, "[]"))]
    except (ValueError, TypeError):
        return []


def is_our_picture(path: Path) -> bool:
    return _texts(path).get("Software") == "gencore"


def is_shareable(path: Path) -> bool:
    return SHAREABLE in _texts(path)


def is_transparent(path: Path) -> bool:
    return _texts(path).get(_MODE) == "RGBA"


def _texts(path: Path) -> dict[Any, Any]:
    try:
        with Image.open(path, formats=["PNG"]) as picture:
            return picture.info | {_MODE: picture.mode}
    except (OSError, ValueError, Image.DecompressionBombError):
        return {}
