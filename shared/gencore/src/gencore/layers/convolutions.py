"""3 × 3 convolutions, with `nn.Conv2d`'s parameters."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gencore.layers import winograd


def is_tuned_for(x: Tensor) -> bool:
    """Large maps in eager float32 on a CPU. Everything else gets torch's own kernels."""
    if torch.compiler.is_compiling() or not x.is_cpu or torch.is_autocast_enabled("cpu"):
        return False
    return x.dtype == torch.float32 and winograd.pays(x)


class Conv3x3(nn.Conv2d):
    """It keeps the image's size."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        if is_tuned_for(x) and self.out_channels >= winograd.FEWEST_CHANNELS:
            return winograd.Convolution.apply(x, self.weight, self.bias)
        return super().forward(x)


def convolve_doubled(conv: Conv3x3, x: Tensor) -> Tensor:
    """Nearest-neighbour doubling and then `conv`, in 4/9 of the arithmetic.

    Taps that read copies of one pixel are added up, which makes a transposed 4 × 4 convolution.
    """
    taps = F.pad(conv.weight.transpose(0, 1).flip(2, 3), (1, 1, 1, 1))
    taps = taps[:, :, 1:] + taps[:, :, :-1]
    kernel = taps[..., 1:] + taps[..., :-1]  # (inputs, outputs, 4, 4)
    return F.conv_transpose2d(x, kernel, conv.bias, stride=2, padding=1)
