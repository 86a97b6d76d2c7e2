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
_MAX_LETTERS = 500_000  # Pillow refuses to open a PNG with over 1 MB in a text chunk


def save_picture(picture: Image.Image, path: Path) -> None:
    file_format = Image.registered_extensions().get(path.suffix.lower())
    if file_format not in ("PNG", "JPEG", "WEBP", "BMP", "TIFF"):
        raise UserError(f"Cannot write a picture to {path}. End its name in .png, .jpg or .webp.")
    texts = PngInfo()
    texts.add_text("Software", "gencore")
    if 0 < len(captions := picture.info.get(CAPTIONS, "")) < _MAX_LETTERS:
        texts.add_text(CAPTIONS, captions)
    with replacing(path) as aside:
        picture.save(aside, file_format, pnginfo=texts)


def read_captions(path: Path) -> list[str]:
    try:
        return [str(caption) for caption in json.loads(_texts(path).get(CAPTIONS, "[]"))]
    except (ValueError, TypeError):
        return []


def is_our_picture(path: Path) -> bool:
    return _texts(path).get("Software") == "gencore"


def _texts(path: Path) -> dict[Any, Any]:
    try:
        with Image.open(path, formats=["PNG"]) as picture:
            return picture.info
    except (OSError, ValueError, Image.DecompressionBombError):
        return {}
