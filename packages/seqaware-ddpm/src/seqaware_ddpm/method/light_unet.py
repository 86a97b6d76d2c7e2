"""The UNet of the preset `modern`, which learns in far fewer steps than DDPM's.

It reads squares of 2 × 2 pixels as channels, so no layer works at full resolution. The time scales,
shifts and gates each block, as in DiT (Peebles and Xie, 2023). Activations are (B, H, W, C).
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqaware_ddpm.method.checks import check_levels
from seqaware_ddpm.method.layers import Denoiser

PATCH_SIZE = 2
_TIME_FEATURES, _HEAD_WIDTH = 32, 32


class LightUNet(Denoiser):
    """Levels below the first have twice `num_res_blocks` each way. The lowest always attends."""

    def __init__(
        self,
        image_size: int | Sequence[int] = 32,
        in_channels: int = 3,
        ch: int = 32,
        ch_mult: Sequence[int] = (1, 2, 3),
        num_res_blocks: int = 1,
        attn_resolutions: Sequence[int] = (),
        dropout: float = 0.0,
        num_timesteps: int = 1000,
    ) -> None:
        super().__init__(image_size, in_channels)
        check_levels(ch_mult)
        self.num_timesteps, self.time_features = num_timesteps, _TIME_FEATURES
        widths = [ch * factor for factor in ch_mult]
        time, patch = 2 * ch, in_channels * PATCH_SIZE**2

        def level(index: int) -> nn.ModuleList:
            attends = min(self.image_shape[1:]) // PATCH_SIZE >> index in attn_resolutions
            attends |= index == len(widths) - 1
            kinds = [False, *[True] * attends, *[False] * (index > 0)] * num_res_blocks
            return nn.ModuleList(Block(widths[index], time, dropout, kind) for kind in kinds)

        self.temb = nn.Sequential(
            nn.Linear(_TIME_FEATURES, time), nn.SiLU(), nn.Linear(time, time), nn.SiLU()
        )
        self.conv_in = _xavier(nn.Conv2d(patch, widths[0], 1))
        self.down = nn.ModuleList(map(level, range(len(widths) - 1)))
        self.downsample = nn.ModuleList(nn.Conv2d(a, b, 2, 2) for a, b in pairwise(widths))
        self.mid = level(len(widths) - 1)
        self.upsample = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, 2) for a, b in pairwise(widths))
        self.up = nn.ModuleList(map(level, range(len(widths) - 1)))
        self.modulation = _zero(nn.Linear(time, 2 * widths[0]))
        self.linear_out = _zero(nn.Linear(widths[0], patch))

    def forward(self, x: Tensor, t: Tensor, augment_labels: Tensor | None = None) -> Tensor:
        """As `UNet.forward`."""
        rates = 10 ** torch.linspace(-0.2, 1.5, _TIME_FEATURES // 2, device=t.device)
        angles = (t / self.num_timesteps)[:, None] * rates
        features = torch.cat([angles.cos(), angles.sin()], dim=1) + self.time_offset(augment_labels)
        time = self.temb(features)[:, None, None]

        def through(blocks: nn.Module, h: Tensor) -> Tensor:
            for block in blocks.children():
                h = block(h, time)
            return h

        x = self.padded(x, PATCH_SIZE * 2 ** len(self.down))
        h = self.conv_in(F.pixel_unshuffle(x, PATCH_SIZE)).permute(0, 2, 3, 1).contiguous()
        skips = []
        for blocks, downsample in zip(self.down, self.downsample, strict=True):
            skips.append(through(blocks, h))
            h = _on_planes(downsample, skips[-1])
        h = through(self.mid, h)
        for blocks, upsample in zip(reversed(self.up), reversed(self.upsample), strict=True):
            h = through(blocks, skips.pop() + _on_planes(upsample, h))
        patches = self.linear_out(_modulate(h, *self.modulation(time).chunk(2, dim=3)))
        return self.cropped(F.pixel_shuffle(patches.permute(0, 3, 1, 2), PATCH_SIZE))

    def blocks(self) -> list[nn.Module]:
        """The units of FSDP and of activation checkpointing."""
        return [module for module in self.modules() if isinstance(module, Block)]


class Block(nn.Module):
    """A 3 × 3 convolution or attention, then a linear layer. It starts as the identity."""

    def __init__(self, width: int, time: int, dropout: float, attends: bool) -> None:
        super().__init__()
        self.modulation = _zero(nn.Linear(time, 3 * width))
        self.mix = Attention(width) if attends else Convolution(width)
        self.dropout = nn.Dropout(dropout)
        self.proj = _xavier(nn.Linear(width, width))

    def forward(self, h: Tensor, time: Tensor) -> Tensor:
        shift, scale, gate = self.modulation(time).chunk(3, dim=3)
        mixed = self.mix(_modulate(h, shift, scale))
        return torch.addcmul(h, gate, self.proj(self.dropout(mixed)))


class Convolution(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = _xavier(nn.Conv2d(width, width, 3, padding=1))

    def forward(self, h: Tensor) -> Tensor:
        return F.silu(_on_planes(self.conv, h))


class Attention(nn.Module):
    """Normalised queries and keys bound the logits, which keeps long runs stable."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = 1 if width % _HEAD_WIDTH else width // _HEAD_WIDTH
        self.qkv = _xavier(nn.Linear(width, 3 * width))
        self.attend_normed = F.scaled_dot_product_attention

    def forward(self, h: Tensor) -> Tensor:
        parts = self.qkv(h).flatten(1, 2).unflatten(2, (3, self.heads, -1)).unbind(2)
        q, k, v = (part.transpose(1, 2) for part in parts)  # (B, heads, HW, C / heads)
        q, k = (F.layer_norm(part, part.shape[-1:]).to(v.dtype) for part in (q, k))
        return self.attend_normed(q, k, v).transpose(1, 2).reshape(h.shape)


def _modulate(h: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(h, h.shape[-1:]), 1 + scale)


def _on_planes(layer: nn.Module, h: Tensor) -> Tensor:
    """Apply a layer that wants (B, C, H, W). It gets a channels-last view, not a copy."""
    return layer(h.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def _xavier(layer: nn.Linear | nn.Conv2d) -> nn.Linear | nn.Conv2d:
    nn.init.xavier_uniform_(_zero(layer).weight.view(len(layer.weight), -1))
    return layer


def _zero(layer: nn.Linear | nn.Conv2d) -> nn.Linear | nn.Conv2d:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
