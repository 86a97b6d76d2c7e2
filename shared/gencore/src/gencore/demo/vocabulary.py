"""What a scene can show, and the words for it."""

import itertools
import re

COLOURS = {
    "red": (230, 25, 25),
    "green": (25, 215, 25),
    "blue": (25, 40, 235),
    "yellow": (235, 220, 20),
    "cyan": (20, 220, 230),
    "magenta": (230, 25, 230),
}
SHAPES = ("circle", "square", "triangle", "cross")
SIZES = {"small": 8, "large": 11}
"""A shape's side, in cells of the 16 × 16 grid."""
PLACES = {
    "top left": (0.0, 0.0),
    "top right": (0.0, 1.0),
    "centre": (0.5, 0.5),
    "bottom left": (1.0, 0.0),
    "bottom right": (1.0, 1.0),
}
"""How far down and to the right a shape lies, as a share of its room to move."""
BACKGROUNDS = {"black": (16, 16, 16), "grey": (128, 128, 128), "white": (240, 240, 240)}

_SPELLINGS = {"gray": "grey", "center": "centre"}

VALUES = (tuple(COLOURS), SHAPES, tuple(SIZES), tuple(PLACES), tuple(BACKGROUNDS))
"""The values of each attribute: colour, shape, size, place and background."""
SCENES = tuple(itertools.product(*VALUES))
CAPTIONS = tuple(
    f"a {size} {colour} {shape} in the {place} on a {background} background"
    for colour, shape, size, place, background in SCENES
)
CLASSES = tuple(f"{colour} {shape}" for colour in COLOURS for shape in SHAPES)


def words(text: str) -> list[str]:
    """The words of any text, without case or punctuation."""
    return [_SPELLINGS.get(word, word) for word in re.findall(r"[^\W_]+", text.casefold())]
