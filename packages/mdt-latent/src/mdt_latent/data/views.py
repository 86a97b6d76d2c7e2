"""Augmentation for cached latents. The network gets EDM's labels, so it does not leak into samples.

A mirrored or interpolated latent is not that of any picture. So those transforms are applied before
encoding, to make a few views of each picture, and latents are only shifted by whole cells.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from gencore.training import AUGMENT_LABEL_COUNT

VIEWS, MOST_VIEWS = "latent_views", 8
"""The column of a cache with each picture's further views, and their limit with the plain one."""
_MIRROR, _ZOOM, _FLIP = 1, 2, 4  # the bits of a view's number


def view(images: Tensor, number: int) -> Tensor:
    """Of uint8 images (B, C, H, W). View 0 is the image itself."""
    if number & _ZOOM:
        height, width = images.shape[2:]
        top, left = height // 10, width // 10
        middle = images[..., top : height - top, left : width - left].float()
        images = F.interpolate(middle, (height, width), mode="bicubic").round().clamp(0, 255).byte()
    return images.flip([axis for axis, bit in ((3, _MIRROR), (2, _FLIP)) if number & bit])


def varied(stored: Tensor, views: Tensor | None, shifts: bool) -> tuple[Tensor, Tensor]:
    """Each of `stored` (B, C, H, W) or of its `views` (B, V, C, H, W), and the labels (B, 9)."""
    rows = torch.arange(len(stored), device=stored.device)
    labels = torch.zeros(len(stored), AUGMENT_LABEL_COUNT, device=stored.device)
    if views is not None:
        number = torch.randint_like(rows, views.shape[1] + 1)
        stored = views[rows, number - 1].where(number.view(-1, 1, 1, 1) > 0, stored)
        labels[:, :3] = torch.stack([number & bit > 0 for bit in (_MIRROR, _FLIP, _ZOOM)], dim=1)
    for axis in (-1, -2) if shifts else ():
        side = stored.shape[axis]
        cells = (torch.randn(len(stored), 1, device=stored.device) * side / 8).round().long()
        places = (torch.arange(side, device=stored.device) + cells) % (2 * side)
        reflected = places.minimum(2 * side - 1 - places)[:, None].unsqueeze(1 - axis)
        stored, labels[:, axis] = stored.take_along_dim(reflected, axis), 8 * cells[:, 0] / side
    return stored, labels
