"""Scenes are drawn on 16 × 16 cells whatever their size in pixels, so one oracle reads them all."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F

from gencore.demo.vocabulary import PLACES

CELLS = 16


@cache
def _sprite(shape: str, side: int) -> np.ndarray:
    down, across = np.mgrid[:side, :side] - (side - 1) / 2
    return {
        "circle": np.hypot(down, across) <= side / 2 - 0.1,
        "square": np.ones((side, side), dtype=bool),
        "triangle": 2 * abs(across) <= down + side / 2 + 0.5,
        "cross": abs(abs(down) - abs(across)) <= side // 5,
    }[shape]


def silhouette(shape: str, side: int, top: int, left: int) -> np.ndarray:
    """uint8 (16, 16): 1 on the shape, 0 elsewhere."""
    cells = np.zeros((CELLS, CELLS), dtype=np.uint8)
    cells[top : top + side, left : left + side] = _sprite(shape, side)
    return cells


def anchor(place: str, side: int) -> np.ndarray:
    """The (top, left) of a shape of this side in this place."""
    return np.ceil(np.array(PLACES[place]) * (CELLS - side)).astype(int)


@cache
def cell_of_pixel(size: int) -> np.ndarray:
    """For each of `size` pixels along a side, the cell that it shows."""
    return (2 * np.arange(size) + 1) * CELLS // (2 * size)


def to_cells(images: torch.Tensor) -> torch.Tensor:
    """The mean colour of each cell, (B, 3, 256) in [0, 1], from images of 16 px or more."""

    def averaging(size: int) -> torch.Tensor:
        members = F.one_hot(torch.from_numpy(cell_of_pixel(size))).float()
        return members / members.sum(0)

    pixels = images.detach().cpu().float()
    pixels = pixels / 255 if images.dtype == torch.uint8 else pixels.clamp(0, 1)
    height, width = pixels.shape[2:]
    return (averaging(height).T @ pixels @ averaging(width)).flatten(2)


def separate(cells: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Explain cells as a blend of two colours.

    Returns the background and the foreground (B, 3), the foreground's share of each cell, and each
    cell's distance from that blend (B, 256).
    """
    # Every shape covers more than 24 cells and fewer than half of them.
    background = cells.median(2, keepdim=True).values
    offsets = cells - background
    boldest = offsets.square().sum(1, keepdim=True).topk(24).indices.expand(-1, 3, -1)
    contrast = offsets.gather(2, boldest).median(2, keepdim=True).values
    share = ((offsets * contrast).sum(1) / contrast.square().sum(1).clamp(min=1e-4)).clamp(0, 1)
    misfit = (offsets - share[:, None] * contrast).square().sum(1).sqrt()
    return background[..., 0], (background + contrast)[..., 0], share, misfit
