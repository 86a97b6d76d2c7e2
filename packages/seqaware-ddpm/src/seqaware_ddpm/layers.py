"""The parts of DDPM's UNet. Attribute names are the checkpoints' keys."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gencore.layers import Conv3x3, convolve_doubled


def time_features(t: Tensor, width: int) -> Tensor:
    """(B,) times as (B, width): all sines, then all cosines, then a zero if the width is odd."""
    half = width // 2
    rates = torch.exp(torch.arange(half, device=t.device) * (-math.log(10_000) / (half - 1)))
    angles = t.float()[:, None] * rates
    return F.pad(torch.cat([angles.sin(), angles.cos()], dim=1), (0, width % 2))


def group_norm(groups: int, width: int) -> nn.GroupNorm:
    return nn.GroupNorm(groups, width, eps=1e-6)


class TimeEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.dense = nn.ModuleList([nn.Linear(width, 4 * width), nn.Linear(4 * width, 4 * width)])

    def forward(self, t: Tensor) -> Tensor:
        first, second = self.dense
        features = time_features(t, self.width).to(next(first.parameters()).dtype)
        # Every block begins with this last SiLU, so it is taken once.
        return F.silu(second(F.silu(first(features))))


class Dropout(nn.Dropout):
    """On a CPU, cuts four 16-bit draws from each random word, which is five times faster."""

    def forward(self, x: Tensor) -> Tensor:
        dropped = round(self.p * 2**16)
        is_eager_cpu = x.device.type == "cpu" and not torch.compiler.is_compiling()
        if not (self.training and is_eager_cpu and 0 < dropped < 2**16):
            return super().forward(x)
        words = x.new_empty(math.ceil(x.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
        draws = words.view(torch.int16)[: x.numel()].view_as(x.movedim(1, -1)).movedim(-1, 1)
        mask = draws.float().ge_(dropped - 2**15).div_(1 - dropped / 2**16)  # channels last, as x
        return x * mask.to(x.dtype)


class Residual(nn.Module):
    def __init__(self, before: int, after: int, time: int, groups: int, dropout: float) -> None:
        super().__init__()
        self.norm1 = group_norm(groups, before)
        self.conv1 = Conv3x3(before, after)
        self.temb_proj = nn.Linear(time, after)
        self.norm2 = group_norm(groups, after)
        self.dropout = Dropout(dropout)
        self.conv2 = Conv3x3(after, after)
        self.nin_shortcut = nn.Conv2d(before, after, 1) if before != after else nn.Identity()

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        h = self.conv1(F.silu(self.norm1(x))).add_(self.temb_proj(time)[:, :, None, None])
        return self.conv2(self.dropout(F.silu(self.norm2(h)))).add_(self.nin_shortcut(x))


class Attention(nn.Module):
    """One head over all pixels."""

    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.norm = group_norm(groups, width)
        self.q, self.k, self.v, self.proj_out = (nn.Conv2d(width, width, 1) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        # As matrix products, the 1×1 convolutions give the layout that fused attention reads.
        pixels = self.norm(x).flatten(2).mT.contiguous()[:, None]  # (B, 1, HW, C)
        q, k, v = (_per_pixel(conv, pixels) for conv in (self.q, self.k, self.v))
        mixed = _per_pixel(self.proj_out, F.scaled_dot_product_attention(q, k, v))
        return x + mixed[:, 0].mT.unflatten(2, x.shape[2:])


def _per_pixel(conv: nn.Conv2d, pixels: Tensor) -> Tensor:
    return F.linear(pixels, conv.weight.flatten(1), conv.bias)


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
        self.conv = Conv3x3(width, width) if with_conv else None

    def forward(self, x: Tensor) -> Tensor:
        if self.conv is None:
            return F.interpolate(x, scale_factor=2.0, mode="nearest")
        return convolve_doubled(self.conv, x)
