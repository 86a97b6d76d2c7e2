"""A 3 × 3 convolution with a quarter of the multiplications: F(4 × 4, 3 × 3) of Lavin and Gray.

"Fast Algorithms for Convolutional Neural Networks", 2015. Each 6 × 6 tile of the input and each
kernel is taken to 36 numbers, whose products give a 4 × 4 tile of the output. Accelerators'
libraries do this by themselves; torch on a CPU does not. Results differ by a few parts in 10⁶.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# The paper's Bᵀ, G and Aᵀ.
_B = [[4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0]]
_B += [[0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1]]
_G = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]  # times 24
_A = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
# Each for rows and columns at once: (36, 36), (36, 9) and (16, 36).
_INPUT, _KERNEL, _OUTPUT = (
    torch.kron(*[torch.tensor(rows, dtype=torch.float32, device="cpu")] * 2) / divisor
    for rows, divisor in [(_B, 1), (_G, 24**2), (_A, 1)]
)
FEWEST_CHANNELS = 64


def pays(x: Tensor) -> bool:
    """Enough channels to repay transforming the tiles, tiles for the kernels, work for Python."""
    batch, channels, height, width = x.shape
    tiles = batch * height * width // 16
    is_large = FEWEST_CHANNELS <= channels <= 2 * tiles and tiles * channels**2 >= 2**20
    return is_large and height % 4 == width % 4 == 0


class Convolution(torch.autograd.Function):
    """`F.conv2d(x, weight, bias, padding=1)` in float32. It is fast on channels-last images."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        kernels, y = _kernels(weight.transpose(0, 1)), _empty(x, len(weight))
        for tiles, out in _pieces(x, y):
            products = _transformed(tiles, _INPUT) @ kernels
            products[7] += bias  # this one of the 36 reaches each output with a factor of 1
            _write(products, out)
        return y

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Both gradients are correlations with the slope, so they share its tiles."""
        x, weight = ctx.saved_tensors
        kernels, of_x = _kernels(weight.flip(2, 3)), _empty(x, x.shape[1])
        of_kernels = torch.zeros_like(kernels)
        for tiles, inputs, out in _pieces(slope, x, of_x):
            slopes = _transformed(tiles, _INPUT)
            _write(slopes @ kernels, out)
            torch.baddbmm(of_kernels, slopes.mT, _transformed(inputs, _OUTPUT.T), out=of_kernels)
        of_weight = (_KERNEL.flip(1).T @ of_kernels.view(36, -1)).T.reshape(weight.shape)
        return of_x, of_weight, slope.sum((0, 2, 3))


def _pieces(source: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The 6 × 6 tiles of `source` and the 4 × 4 tiles of the others, as many as stay in cache.

    Each is a view of shape (side, side, images, rows, columns, C).
    """
    _, channels, height, width = source.shape
    rows = max(1, channels * torch.get_num_threads() // (width // 4))
    images = max(1, rows // (height // 4))
    for first, *rest in zip(*(x.split(images) for x in (source, *others)), strict=True):
        tiles = [_tiles(F.pad(first, (1, 1, 1, 1)), 6), *(_tiles(x, 4) for x in rest)]
        yield from zip(*(x.split(rows, dim=3) for x in tiles), strict=True)


def _tiles(images: Tensor, side: int) -> Tensor:
    return images.unfold(2, side, 4).unfold(3, side, 4).permute(4, 5, 0, 2, 3, 1)


def _transformed(tiles: Tensor, matrix: Tensor) -> Tensor:
    """(36, tiles, C)."""
    return (matrix @ tiles.reshape(matrix.shape[1], -1)).view(36, -1, tiles.shape[-1])


def _kernels(weight: Tensor) -> Tensor:
    """From (inputs, outputs, 3, 3) to (36, inputs, outputs)."""
    return (_KERNEL @ weight.reshape(-1, 9).T).view(36, len(weight), -1)


def _write(products: Tensor, tiles: Tensor) -> None:
    tiles.copy_((_OUTPUT @ products.view(36, -1)).view(tiles.shape))


def _empty(like: Tensor, channels: int) -> Tensor:
    shape = (len(like), channels, *like.shape[2:])
    return torch.empty(shape, dtype=like.dtype, memory_format=torch.channels_last)
