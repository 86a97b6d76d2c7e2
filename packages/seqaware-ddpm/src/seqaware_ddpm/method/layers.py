"""The parts of DDPM's UNet. Attribute names are the checkpoints' keys."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqaware_ddpm.method.checks import check_images


def time_features(t: Tensor, width: int) -> Tensor:
    """(B,) times as (B, width): all sines, then all cosines, then a zero if the width is odd."""
    half = width // 2
    rates = torch.exp(torch.arange(half, device=t.device) * (-math.log(10_000) / (half - 1)))
    angles = t.float()[:, None] * rates
    return F.pad(torch.cat([angles.sin(), angles.cos()], dim=1), (0, width % 2))


class Denoiser(nn.Module):
    """What both UNets share: they take any size, and may be told how each image was augmented.

    `image_size` is a square's side, or a height and width.
    """

    time_features: int

    def __init__(self, image_size: int | Sequence[int], in_channels: int) -> None:
        super().__init__()
        height, width = image_size if isinstance(image_size, Sequence) else (image_size, image_size)
        self.image_size, self.in_channels = image_size, in_channels
        self.image_shape = in_channels, height, width

    def padded(self, x: Tensor, unit: int) -> Tensor:
        """With zeros below and to the right, up to multiples of `unit`."""
        check_images(x.shape, self.image_shape)
        below, right = (-side % unit for side in self.image_shape[1:])
        return F.pad(x, (0, right, 0, below)) if below or right else x

    def cropped(self, x: Tensor) -> Tensor:
        return x[..., : self.image_shape[1], : self.image_shape[2]].contiguous()

    def read_augment_labels(self, count: int) -> None:
        """Add the layer for `count` such labels. Sampling does without it."""
        self.augment_proj = nn.Linear(count, self.time_features, bias=False)
        nn.init.zeros_(self.augment_proj.weight)

    def time_offset(self, augment_labels: Tensor | None) -> Tensor | int:
        """What is added to the sines and cosines of the time."""
        return 0 if augment_labels is None else self.augment_proj(augment_labels)


def group_norm(groups: int, width: int) -> nn.GroupNorm:
    return nn.GroupNorm(groups, width, eps=1e-6)


def conv3x3(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class TimeEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.dense = nn.ModuleList([nn.Linear(width, 4 * width), nn.Linear(4 * width, 4 * width)])

    def forward(self, t: Tensor, offset: Tensor | int = 0) -> Tensor:
        first, second = self.dense
        features = (time_features(t, self.width) + offset).to(next(first.parameters()).dtype)
        # Every block begins with this last SiLU, so it is taken once.
        return F.silu(second(F.silu(first(features))))


class Residual(nn.Module):
    def __init__(self, before: int, after: int, time: int, groups: int, dropout: float) -> None:
        super().__init__()
        self.norm1 = group_norm(groups, before)
        self.conv1 = conv3x3(before, after)
        self.temb_proj = nn.Linear(time, after)
        self.norm2 = group_norm(groups, after)
        self.dropout = nn.Dropout(dropout)
        self.conv2 = conv3x3(after, after)
        self.nin_shortcut = nn.Conv2d(before, after, 1) if before != after else nn.Identity()

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        h = self.conv1(F.silu(self.norm1(x))) + self.temb_proj(time)[:, :, None, None]
        return self.nin_shortcut(x) + self.conv2(self.dropout(F.silu(self.norm2(h))))


class Attention(nn.Module):
    """One head over all pixels."""

    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.norm = group_norm(groups, width)
        self.q, self.k, self.v, self.proj_out = (nn.Conv2d(width, width, 1) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(x)
        # Each is (B, 1, HW, C), the layout that fused attention reads.
        q, k, v = (conv(h).flatten(2).mT[:, None].contiguous() for conv in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v)[:, 0].mT.unflatten(2, x.shape[2:])
        return x + self.proj_out(mixed)


class Downsample(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.pad(x, (0, 1, 0, 1)))  # TensorFlow's "same" pads one side only


class Upsample(nn.Module):
    """Repeats each pixel 2 × 2 times, then convolves."""

    def __init__(self, width: int, with_conv: bool) -> None:
        super().__init__()
        self.conv = conv3x3(width, width) if with_conv else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.interpolate(x, scale_factor=2.0, mode="nearest"))
