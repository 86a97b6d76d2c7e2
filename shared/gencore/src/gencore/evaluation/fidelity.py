"""How close each picture is to its original, pixel by pixel. Both are uint8, or from 0 to 1."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gencore.errors import UserError

_WINDOW = 11
_WINDOW_DEVIATION = 1.5
_STABILISERS = (0.01**2, 0.03**2)


def psnr(images: Tensor, originals: Tensor) -> Tensor:
    """Peak signal-to-noise ratio in dB, (B,). It stops at 100, so that a mean stays finite."""
    x, y = _unit_pair(images, originals)
    return -10 * (x - y).square().mean((1, 2, 3)).clamp(min=1e-10).log10()


def ssim(images: Tensor, originals: Tensor) -> Tensor:
    """Structural similarity (Wang et al., 2004), (B,), averaged over channels and whole windows."""
    x, y = _unit_pair(images, originals)
    side = min(_WINDOW, *x.shape[2:])
    offsets = torch.arange(side, device=x.device) - (side - 1) / 2
    window = (-(offsets**2) / (2 * _WINDOW_DEVIATION**2)).softmax(0).view(1, 1, 1, side)

    def local_mean(values: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            planes = F.conv2d(F.conv2d(values.flatten(0, 1)[:, None], window), window.mT)
        return planes.unflatten(0, values.shape[:2]).flatten(1)

    mean_x, mean_y = local_mean(x), local_mean(y)
    squares, product = mean_x**2 + mean_y**2, mean_x * mean_y
    variances, covariance = local_mean(x**2 + y**2) - squares, local_mean(x * y) - product
    c1, c2 = _STABILISERS
    return ((2 * product + c1) / (squares + c1) * (2 * covariance + c2) / (variances + c2)).mean(1)


def _unit_pair(*pair: Tensor) -> list[Tensor]:
    first, second = (tuple(images.shape) for images in pair)
    if first != second or len(first) != 4:
        raise UserError(f"Both batches need one shape (B, C, H, W), not {first} and {second}.")
    return [x / 255 if x.dtype == torch.uint8 else x.float().clamp(0, 1) for x in pair]
