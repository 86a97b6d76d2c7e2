"""Released names that are plain torch."""

from torch import Tensor, nn


class Conv3x3(nn.Conv2d):
    """A 3 × 3 convolution that keeps the image's size."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)  # torch's names its argument `input`


def convolve_doubled(conv: Conv3x3, x: Tensor) -> Tensor:
    """Nearest-neighbour doubling, and then `conv`."""
    return conv(nn.functional.interpolate(x, scale_factor=2.0))
