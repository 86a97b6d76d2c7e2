"""Annotations as the RGB pictures that the model reads, (H, W, 3) uint8."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from gencore import UserError
from gencore.data import BadSample

_HEX = (
    "000000 787878 b47878 06e6e6 503232 04c803 787850 8c8c8c cc05ff e6e6e6 04fa07 e005ff ebff07 "
    "96053d 787846 08ff33 ff0652 8fff8c ccff04 ff3307 cc4603 0066c8 3de6fa ff0633 0b66ff ff0747 "
    "ff09e0 0907e6 dcdcdc ff095c 7009ff 08ffd6 07ffe0 ffb806 0aff47 ff290a 07ffff e0ff08 6608ff "
    "ff3d06 ffc207 ff7a08 00ff14 ff0829 ff0599 0633ff eb0cff a09614 00a3ff 8c8c8c fa0a0f 14ff00 "
    "1fff00 ff1f00 ffe000 99ff00 0000ff ff4700 00ebff 00adff 1f00ff 0bc8c8 ff5200 00fff5 003dff "
    "00ff70 00ff85 ff0000 ffa300 ff6600 c2ff00 008fff 33ff00 0052ff 00ff29 00ffad 0a00ff adff00 "
    "00ff99 ff5c00 ff00ff ff00f5 ff0066 ffad00 ff0014 ffb8b8 001fff 00ff3d 0047ff ff00cc 00ffc2 "
    "00ff52 000aff 0070ff 3300ff 00c2ff 007aff 00ffa3 ff9900 00ff0a ff7000 8fff00 5200ff a3ff00 "
    "ffeb00 08b8aa 8500ff 00ff5c b800ff ff001f 00b8ff 00d6ff ff0070 5cff00 00e0ff 70e0ff 46b8a0 "
    "a300ff 9900ff 47ff00 ff00a3 ffcc00 ff008f 00ffeb 85ff00 ff00eb f500ff ff007a fff500 0abed4 "
    "d6ff00 00ccff 1400ff ffff00 0099ff 0029ff 00ffcc 2900ff 29ff00 ad00ff 00f5ff 4700ff 7a00ff "
    "00ffb8 005cff b8ff00 0085ff ffd600 19c2c2 66ff00 5c00ff "
)
PALETTE = np.array(list(bytes.fromhex(_HEX)), np.uint8).reshape(-1, 3)
"""Black, then the 150 colours of ADE20K's classes, in which ControlVAR draws masks."""

CELL_COLOURS = np.array(list(itertools.product((0, 64, 128, 192, 255), repeat=3))[1:], np.uint8)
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
