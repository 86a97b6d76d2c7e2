"""Against overfitting: EDM's non-leaky augmentation (Karras et al., 2022, appendix F.2).

The network is told how each image was transformed, and sampling asks for no transform, so the
transforms do not leak into the samples.
"""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gencore.console import say
from gencore.settings import RunConfig

AUGMENT_LABEL_COUNT = 9


def may_overfit(config: RunConfig, data: Any, remedy: str) -> bool:
    """Whether the run passes over its data many times. If so, it says that `remedy` is on.

    `data` is the number of samples, or a stream, whose number is then estimated.
    """
    samples, many = config.first_length() * config.global_batch_size, config.MANY_EPOCHS
    count = data if isinstance(data, int) else data.rough_count(samples / many)
    epochs = config.epochs or samples / count
    if epochs > many:
        say(f"The run has {epochs:,.0f} epochs, so {remedy} is on against overfitting.")
    return epochs > many


def augment(
    images: Tensor, probability: float = 0.12, *, label_channels: int = 0
) -> tuple[Tensor, Tensor]:
    """Float images (B, C, H, W), each transformed at random, and the labels (B, 9).

    Half are mirrored. Each of the other five transforms has this `probability`.
    The last `label_channels` are not interpolated, and so keep their values.
    """
    if torch.is_autocast_enabled(images.device.type):  # half precision would shift every picture
        with torch.autocast(images.device.type, enabled=False):
            return augment(images, probability, label_channels=label_channels)
    mirror, flip, turn, axis, is_oblique = torch.rand(5, len(images), device=images.device)
    zoom, stretch, x, y = torch.randn(4, len(images), device=images.device)
    applies = torch.rand(5, len(images), device=images.device) < probability
    mirror, flip = (mirror < 0.5).float(), (flip < 0.5).float() * applies[0]
    zoom, stretch, x, y = zoom * applies[1], stretch * applies[2], x * applies[3], y * applies[3]
    turn = math.pi * (2 * turn - 1) * applies[4]
    axis = math.pi * (2 * axis - 1) * (is_oblique < 0.5)

    # Where each pixel is read from, in coordinates that run from −1 to 1.
    along = 2 ** (0.2 * stretch)
    stretched = _rotation(axis) @ _scaling(along, 1 / along) @ _rotation(-axis)
    matrix = _scaling(1 - 2 * mirror, 1 - 2 * flip) @ _rotation(turn) @ stretched
    matrix = 2 ** (0.2 * zoom[:, None, None]) * matrix
    if (aspect := images.shape[3] / images.shape[2]) != 1:  # or a turn would shear the picture
        matrix[:, 0, 1] /= aspect
        matrix[:, 1, 0] *= aspect
    theta = torch.cat([matrix, 0.25 * torch.stack([x, y], dim=1)[..., None]], dim=2)
    grid = F.affine_grid(theta, list(images.shape), align_corners=False)
    read = partial(F.grid_sample, grid=grid, padding_mode="reflection", align_corners=False)
    moved = read(images)
    if label_channels:
        moved[:, -label_channels:] = read(images[:, -label_channels:], mode="nearest")
    labels = (
        mirror,
        flip,
        zoom,
        turn.cos() - 1,
        turn.sin(),
        stretch * axis.cos(),
        stretch * axis.sin(),
    )
    return moved, torch.stack([*labels, x, y], dim=1)


def _rotation(angle: Tensor) -> Tensor:
    return torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], dim=1).view(-1, 2, 2)


def _scaling(x: Tensor, y: Tensor) -> Tensor:
    return torch.stack([x, y], dim=1).diag_embed()
