"""Reads a scene's attributes back from its pixels, by matching it with every shape and place."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
import torch

from gencore.demo.grid import CELLS, anchor, separate, silhouette, to_cells
from gencore.demo.vocabulary import (
    BACKGROUNDS,
    CLASSES,
    COLOURS,
    PLACES,
    SHAPES,
    SIZES,
    VALUES,
    words,
)
from gencore.errors import UserError

_SIDES = {7: "small", 8: "small", 9: "small", 10: "large", 11: "large", 12: "large"}
_COLOUR_TOLERANCE = 0.33  # In the unit RGB cube, where the palette's colours are 0.7 or more apart.
_PLACE_TOLERANCE = 2.6  # Cells from the anchor.
_SOFTNESS = 0.9  # Soft cells for each cell of the outline; a clear blur has about two.
_ANY = -1


def judge(
    images: torch.Tensor,
    *,
    captions: Sequence[str] | None = None,
    labels: Sequence[int] | torch.Tensor | None = None,
) -> torch.Tensor:
    """Whether each image is a well-formed scene that shows all that its caption and label name.

    `images` is (B, 3, S, S), uint8 or float in [0, 1]. Returns bool (B,), on the CPU.
    """
    if images.ndim != 4 or images.shape[1] != 3 or min(images.shape[2:]) < CELLS:
        raise UserError(
            f"The oracle reads RGB images of {CELLS} px or more, as (B, 3, S, S), "
            f"not {tuple(images.shape)}."
        )
    with torch.autocast("cpu", enabled=False):
        readings = [_read(to_cells(part)) for part in images.split(256)]
    verdicts, seen = (torch.cat(parts) for parts in zip(*readings, strict=True))
    for texts in (captions, None if labels is None else [_class_name(int(n)) for n in labels]):
        if texts is None:
            continue
        if len(texts) != len(images):
            raise UserError(f"{len(images)} images came with {len(texts)} captions or labels.")
        asked = torch.tensor([_named_attributes(text) for text in texts]).view_as(seen)
        verdicts &= ((asked == seen) | (asked == _ANY)).all(1)
    return verdicts


def oracle_accuracy(
    images: torch.Tensor,
    *,
    captions: Sequence[str] | None = None,
    labels: Sequence[int] | torch.Tensor | None = None,
) -> float:
    """The share of images that `judge` accepts."""
    if len(images) == 0:
        raise UserError("The oracle needs at least one image.")
    return int(judge(images, captions=captions, labels=labels).sum()) / len(images)


def _read(cells: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Which pictures are well-formed (B,), and their attributes as indices into VALUES (B, 5)."""
    background, foreground, share, misfit = separate(cells)
    silhouettes, facts = _templates()
    best = (silhouettes.sum(1) - 2 * share @ silhouettes.T).argmin(1)  # least squares
    side, outline, shape, size, place = facts[best].T
    colour, known_colour = _nearest(foreground, COLOURS)
    backdrop, known_backdrop = _nearest(background, BACKGROUNDS)

    wrong = ((share - silhouettes[best]).abs() > 0.5) | (misfit > _COLOUR_TOLERANCE)
    soft = (share - 0.5).abs() < 0.25
    well_formed = (
        known_colour
        & known_backdrop
        & cells.isfinite().all(2).all(1)
        & (wrong.sum(1) <= side)  # as much as one whole side out of line
        & (soft.sum(1) <= _SOFTNESS * outline)
    )
    return well_formed, torch.stack([colour, shape, size, place, backdrop], dim=1)


def _nearest(
    colours: torch.Tensor, palette: Mapping[str, tuple[int, int, int]]
) -> tuple[torch.Tensor, torch.Tensor]:
    swatches = torch.tensor(list(palette.values())) / 255
    distance, index = (colours[:, None] - swatches).norm(dim=2).min(1)
    return index, distance <= _COLOUR_TOLERANCE


@cache
def _templates() -> tuple[torch.Tensor, torch.Tensor]:
    """Each shape at each side and offset (N, 256); its side, outline, shape, size and place."""
    silhouettes, facts = [], []
    for side, size in _SIDES.items():
        anchors = np.stack([anchor(place, SIZES[size]) + SIZES[size] / 2 for place in PLACES])
        for top, left in np.ndindex(CELLS - side + 1, CELLS - side + 1):
            distances = np.linalg.norm(anchors - (top + side / 2, left + side / 2), axis=1)
            place = distances.argmin() if distances.min() <= _PLACE_TOLERANCE else len(PLACES)
            for number, shape in enumerate(SHAPES):
                cells = silhouette(shape, side, top, left)
                outline = round(np.hypot(*np.gradient(cells.astype(float))).sum())
                silhouettes.append(cells.ravel())
                facts.append((side, outline, number, list(SIZES).index(size), int(place)))
    return torch.from_numpy(np.stack(silhouettes)).float(), torch.tensor(facts)


def _class_name(label: int) -> str:
    if not 0 <= label < len(CLASSES):
        raise UserError(f"The demo's labels run from 0 to {len(CLASSES) - 1}; {label} is not one.")
    return CLASSES[label]


def _named_attributes(caption: str) -> list[int]:
    """For each attribute, the index of the value that the caption names, or _ANY."""
    text = f" {' '.join(words(caption))} "
    named = [[n for n, value in enumerate(values) if f" {value} " in text] for values in VALUES]
    if max(map(len, named)) != 1:
        raise UserError(
            f"The oracle cannot judge {caption!r}: a caption must name one shape by its "
            "attributes, as in 'a small red circle in the top left on a black background'."
        )
    return [found[0] if found else _ANY for found in named]
