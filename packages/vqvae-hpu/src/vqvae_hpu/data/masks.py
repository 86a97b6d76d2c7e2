"""Annotations as the RGB pictures that the model reads, (H, W, 3) uint8."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from gencore import UserError
from gencore.data import BadSample
from vqvae_hpu.data.palette import CELL_COLOURS, PALETTE

Annotations = Sequence[Mapping[str, Any]]
Size = tuple[int, int]
"""Width and height."""

_MIN_COCO_AREA, _MIN_CELL_AREA, _CELLS = 3000, 5000, 11


def instance_colors(segmentation: Tensor) -> Tensor:
    """Colour the connected non-black regions of a label picture, from the bottom right on."""
    from scipy import ndimage

    if segmentation.ndim != 3 or segmentation.shape[2] != 3:
        raise UserError(f"A segmentation has shape (H, W, 3), not {tuple(segmentation.shape)}.")
    regions, count = ndimage.label(segmentation.numpy(force=True).any(2), np.ones((3, 3)))
    rows, columns = np.nonzero(regions)
    labels = regions[rows, columns] - 1
    centres = np.bincount(labels, rows + columns, count) / np.bincount(labels, minlength=count)
    colours = np.zeros((count + 1, 3), np.uint8)
    colours[1 + np.argsort(-centres, kind="stable")] = _nth_colour(np.arange(count))
    return torch.from_numpy(colours[regions]).to(segmentation.device)


def draw_coco(annotations: Annotations, size: Size) -> np.ndarray:
    """Large instances that are no crowds, from the bottom up, and then from left to right."""
    shapes = []
    for annotation in annotations:
        segmentation = annotation.get("segmentation")
        if segmentation and not annotation.get("iscrowd") and annotation["area"] > _MIN_COCO_AREA:
            region = _region(segmentation, size)
            if isinstance(segmentation, Mapping):
                x, y = _centre(region)
            else:
                x, y = np.concatenate(segmentation).reshape(-1, 2).mean(0)
            shapes.append(((-y, x), region))
    mask = np.zeros((*size[::-1], 3), np.uint8)
    for number, (_, region) in enumerate(sorted(shapes, key=lambda shape: shape[0])):
        mask[region] = _nth_colour(number)
    return mask


def draw_by_distance(annotations: Annotations, size: Size) -> np.ndarray:
    """SA-1B: a pixel takes the colour of the region nearest the top left that covers it."""
    shapes = [annotation["segmentation"] for annotation in annotations]
    # Regions are decoded twice, since a hundred of them would take 300 MB at once.
    shapes.sort(key=lambda shape: float(np.hypot(*_centre(_region(shape, size)))))
    rows = np.zeros(size[::-1], np.uint8)
    for number in reversed(range(len(shapes))):
        rows[_region(shapes[number], size)] = number % len(PALETTE)
    return PALETTE[rows]


def draw_by_cell(annotations: Annotations, size: Size) -> np.ndarray:
    """ImageNet-M and EntitySeg: the colour follows from the grid cell of a region's centre."""
    mask = np.zeros((*size[::-1], 3), np.uint8)
    for annotation in annotations:
        if annotation["area"] >= _MIN_CELL_AREA:
            region = _region(annotation["segmentation"], size)
            column, row = np.array(_centre(region)) // (np.array(size) / _CELLS)
            mask[region] = CELL_COLOURS[int(column * row)]
    return mask


def require_size(mask: Size, image: Size) -> None:
    if mask != image:
        raise BadSample(
            f"its mask is {mask[0]} × {mask[1]} px, but the image is {image[0]} × {image[1]}"
        )


def run_length_size(segmentation: Mapping[str, Any]) -> Size:
    height, width = segmentation["size"]
    return width, height


def _nth_colour(number: Any) -> np.ndarray:
    return PALETTE[1 + number % (len(PALETTE) - 1)]


def _centre(region: np.ndarray) -> tuple[float, float]:
    area = max(1, region.sum())
    x, y = (region.sum(axis) @ np.arange(region.shape[1 - axis]) / area for axis in (0, 1))
    return x, y


def _region(segmentation: Any, size: Size) -> np.ndarray:
    """COCO's polygons or run lengths, as booleans."""
    if not isinstance(segmentation, Mapping):
        canvas = Image.new("1", size)
        for polygon in segmentation:
            ImageDraw.Draw(canvas).polygon(polygon, fill=1)
        return np.asarray(canvas)

    from pycocotools import mask as coco_mask

    require_size(run_length_size(segmentation), size)
    if isinstance(segmentation["counts"], list):
        segmentation = coco_mask.frPyObjects(dict(segmentation), *size[::-1])
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # from NumPy 2
        return coco_mask.decode(dict(segmentation)).astype(bool)
