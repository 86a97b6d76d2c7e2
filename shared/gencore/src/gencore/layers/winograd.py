"""Winograd's F(4 × 4, 3 × 3) convolution (Lavin and Gray, 2016), for frozen networks on a CPU.

It needs a quarter of the multiplications, and differs from torch's result by about 1e-5.
"""

from functools import cached_property
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gencore.layers.cpu_kernels import is_tuned_for

M = TypeVar("M", bound=nn.Module)

_FEWEST_CHANNELS = 128  # with fewer, the transforms cost more than they save
_TILES_AT_ONCE = 128  # so that they stay in the processor's cache


def swap_in_winograd(network: M) -> M:
    """Change `network` in place. Its weights must not change once it has been called."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and layer.groups == 1:
            form = layer.kernel_size, layer.stride, layer.padding, layer.dilation
            is_wide = min(layer.in_channels, layer.out_channels) >= _FEWEST_CHANNELS
            if is_wide and form == ((3, 3), (1, 1), (1, 1), (1, 1)):
                layer.__class__ = WinogradConv
    return network


class WinogradConv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        if not is_tuned_for(input) or input.requires_grad or self.weight.requires_grad:
            return super().forward(input)
        (count, channels, height, width), (spread, kernels, gather) = input.shape, self._factors
        padded = F.pad(input.permute(0, 2, 3, 1), (0, 0, 1, 1 + -width % 4, 1, 1 + -height % 4))
        tiles = padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3)  # 6 6 N h w C
        rows, columns = tiles.shape[3:5]
        output = input.new_empty(count, rows, 4, columns, 4, self.out_channels)
        places, at_once = output.permute(2, 4, 0, 1, 3, 5), max(1, _TILES_AT_ONCE // columns)
        for images in _slices(count, max(1, at_once // rows)):
            for band in _slices(rows, at_once):
                points = (spread @ tiles[:, :, images, band].reshape(36, -1)).view(36, -1, channels)
                place = places[:, :, images, band]
                place.copy_((gather @ (points @ kernels).view(36, -1)).view(place.shape))
        output = output.view(count, 4 * rows, 4 * columns, -1)[:, :height, :width]
        return (output if self.bias is None else output.add_(self.bias)).permute(0, 3, 1, 2)

    @cached_property
    def _factors(self) -> tuple[Tensor, Tensor, Tensor]:
        """The input's transform (36, 36), the transformed weights, and the output's (16, 36)."""
        points = torch.tensor([0, 1, -1, 2, -0.5], dtype=torch.float64)

        def values(terms: int) -> Tensor:
            """(6, terms): from a polynomial's coefficients to its values there and at infinity."""
            return torch.cat([torch.vander(points, terms, increasing=True), torch.eye(terms)[-1:]])

        matrices = values(6).inverse().T.contiguous(), values(3), values(4).T.contiguous()
        spread, of_kernel, gather = (torch.kron(m, m).float() for m in matrices)
        kernels = of_kernel @ self.weight.permute(2, 3, 1, 0).reshape(9, -1)
        return spread, kernels.view(36, self.in_channels, -1), gather


def _slices(length: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, length, step)]
