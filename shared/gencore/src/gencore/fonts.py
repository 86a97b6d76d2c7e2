"""Text in pictures, in whatever script the captions have."""

import io
import shutil
import subprocess
from functools import cache

import pymupdf_fonts
from PIL import ImageFont

Font = ImageFont.FreeTypeFont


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
