"""Finite scalar quantization (FSQ; Mentzer et al., 2024): each channel is rounded to a few levels.

The codebook is a fixed grid, so it cannot collapse and needs no revival. The paper bounds latents
with tanh. Here a penalty holds them on the grid, so that rounding finds the nearest code, as
diffusers' VQModel does.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from vqvae_hpu.method.quantizer import MultiScaleQuantizer, Quantized

SPACING = 0.5


class ScalarQuantizer(MultiScaleQuantizer):
    """With several scales, each rounds what the coarser ones left over to the same grid."""

    def __init__(
        self, levels: Sequence[int], v_patch_nums: Sequence[int], quant_resi: float, shared: int
    ) -> None:
        sizes = math.prod(levels), len(levels), v_patch_nums
        super().__init__(*sizes, quant_resi=quant_resi, share_quant_resi=shared)
        self.levels = tuple(levels)
        axes = [SPACING * (torch.arange(count) - (count - 1) / 2) for count in levels]
        grid = torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1)
        self.embedding.weight.requires_grad_(False).copy_(grid.flatten(0, -2))

    def forward(self, f: Tensor, *, count: bool = True) -> Quantized:
        quantized, _, tokens = super().forward(f, count=count)
        beyond_grid = ((f - quantized.detach()).float().abs() - SPACING / 2).relu()
        return Quantized(quantized, beyond_grid.square().mean(), tokens)

    def _nearest(self, rows: Tensor) -> Tensor:
        tokens = torch.zeros_like(rows[:, 0], dtype=torch.int64)
        for values, count in zip(rows.nan_to_num().T, self.levels, strict=True):
            digits = (values / SPACING + (count - 1) / 2).round().clamp(0, count - 1)
            tokens = tokens * count + digits.long()
        return tokens
