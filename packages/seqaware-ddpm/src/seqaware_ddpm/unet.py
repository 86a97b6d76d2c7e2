"""The UNet of DDPM (Ho et al., 2020), under the names that its checkpoints use."""

import math
from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gencore import UserError
from seqaware_ddpm.checks import check_architecture


def time_features(t: Tensor, width: int) -> Tensor:
    """(B,) times as (B, width): all sines, then all cosines, then a zero if the width is odd."""
    half = width // 2
    rates = torch.exp(torch.arange(half, device=t.device) * (-math.log(10_000) / (half - 1)))
    angles = t.float()[:, None] * rates
    return F.pad(torch.cat([angles.sin(), angles.cos()], dim=1), (0, width % 2))


def _norm(groups: int, width: int) -> nn.GroupNorm:
    return nn.GroupNorm(groups, width, eps=1e-6)


def _conv(before: int, after: int) -> nn.Conv2d:
    return nn.Conv2d(before, after, 3, padding=1)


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


class Residual(nn.Module):
    def __init__(self, before: int, after: int, time: int, groups: int, dropout: float) -> None:
        super().__init__()
        self.norm1 = _norm(groups, before)
        self.conv1 = _conv(before, after)
        self.temb_proj = nn.Linear(time, after)
        self.norm2 = _norm(groups, after)
        self.dropout = nn.Dropout(dropout)
        self.conv2 = _conv(after, after)
        self.nin_shortcut = nn.Conv2d(before, after, 1) if before != after else nn.Identity()

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        h = self.conv1(F.silu(self.norm1(x))) + self.temb_proj(time)[:, :, None, None]
        return self.nin_shortcut(x) + self.conv2(self.dropout(F.silu(self.norm2(h))))


class Attention(nn.Module):
    """One head over all pixels."""

    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.norm = _norm(groups, width)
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
    def __init__(self, width: int, with_conv: bool) -> None:
        super().__init__()
        self.conv = _conv(width, width) if with_conv else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.interpolate(x, scale_factor=2.0, mode="nearest"))


class Level(nn.Module):
    """The blocks of one resolution. Checkpoints of optimizers depend on this order."""

    downsample: nn.Module
    upsample: nn.Module

    def __init__(self, blocks: Sequence[Residual], width: int, groups: int, attends: bool) -> None:
        super().__init__()
        self.block = nn.ModuleList(blocks)
        self.attn = nn.ModuleList(
            Attention(width, groups) if attends else nn.Identity() for _ in blocks
        )

    def pairs(self) -> Iterator[tuple[nn.Module, nn.Module]]:
        return zip(self.block, self.attn, strict=True)


class Middle(nn.Module):
    def __init__(self, width: int, time: int, groups: int, dropout: float) -> None:
        super().__init__()
        self.block_1 = Residual(width, width, time, groups, dropout)
        self.attn_1 = Attention(width, groups)
        self.block_2 = Residual(width, width, time, groups, dropout)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.block_2(self.attn_1(self.block_1(x, time)), time)


class UNet(nn.Module):
    """Predicts the noise in an image. The defaults are the CIFAR-10 model."""

    def __init__(
        self,
        image_size: int = 32,
        in_channels: int = 3,
        out_ch: int = 3,
        ch: int = 128,
        ch_mult: Sequence[int] = (1, 2, 2, 2),
        num_res_blocks: int = 2,
        attn_resolutions: Sequence[int] = (16,),
        dropout: float = 0.1,
        resamp_with_conv: bool = True,
        num_groups: int = 32,
    ) -> None:
        super().__init__()
        check_architecture(image_size, ch, ch_mult, num_groups)
        self.image_size, self.in_channels = image_size, in_channels
        widths = [ch * factor for factor in ch_mult]

        def level(index: int, inputs: Sequence[int]) -> Level:
            blocks = [Residual(n, widths[index], 4 * ch, num_groups, dropout) for n in inputs]
            return Level(blocks, widths[index], num_groups, image_size >> index in attn_resolutions)

        self.temb = TimeEmbedding(ch)
        self.conv_in = _conv(in_channels, ch)
        skips = [ch]  # the widths of what the way down leaves for the way up
        down: list[Level] = []
        for index, width in enumerate(widths):
            down.append(level(index, [skips[-1], *[width] * (num_res_blocks - 1)]))
            skips += [width] * num_res_blocks
            if index < len(widths) - 1:
                down[-1].downsample = Downsample(width) if resamp_with_conv else nn.AvgPool2d(2)
                skips.append(width)
        self.down = nn.ModuleList(down)
        self.mid = Middle(widths[-1], 4 * ch, num_groups, dropout)

        up: list[Level] = []
        below = widths[-1]
        for index, width in reversed(list(enumerate(widths))):
            up.insert(
                0, level(index, [n + skips.pop() for n in [below, *[width] * num_res_blocks]])
            )
            if index > 0:
                up[0].upsample = Upsample(width, resamp_with_conv)
            below = width
        self.up = nn.ModuleList(up)
        self.norm_out = _norm(num_groups, widths[0])
        self.conv_out = _conv(widths[0], out_ch)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        """The noise in images x (B, C, S, S) at times t (B,), which may be fractional."""
        if x.shape[1:] != (self.in_channels, self.image_size, self.image_size):
            raise UserError(
                f"This model reads batches of shape (B, {self.in_channels}, {self.image_size}, "
                f"{self.image_size}), not {tuple(x.shape)}."
            )
        time = self.temb(t)
        h = self.conv_in(x)
        skips = [h]
        for level in cast(Sequence[Level], self.down):
            for block, attention in level.pairs():
                h = attention(block(h, time))
                skips.append(h)
            if hasattr(level, "downsample"):
                h = level.downsample(h)
                skips.append(h)
        h = self.mid(h, time)
        for level in reversed(cast(Sequence[Level], self.up)):
            for block, attention in level.pairs():
                h = attention(block(torch.cat([h, skips.pop()], dim=1), time))
            if hasattr(level, "upsample"):
                h = level.upsample(h)
        return self.conv_out(F.silu(self.norm_out(h)))

    def blocks(self) -> list[nn.Module]:
        """The units that FSDP gathers one at a time."""
        return [module for module in self.modules() if isinstance(module, Residual | Attention)]
