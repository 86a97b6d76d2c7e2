"""Diffusion on large pictures at the cost of small ones.

A network denoises the means of squares of pixels. Averaging r × r pixels divides the noise level by
r, so the noise of the picture is r times that of the network (Hoogeboom et al., 2023). A thin head
then estimates the clean pixels within each square, and not their noise (Li and He, 2025).
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_SPREAD = 0.3  # of pixels around their square's mean, where that of the whole picture is 1


class DetailHead(nn.Module):
    """Convolutions with one position for each square. It starts as bicubic enlargement."""

    def __init__(self, channels: int, factor: int, width: int, given_channels: int = 0) -> None:
        super().__init__()
        self.factor = factor
        self.first = nn.Conv2d(channels + (channels + given_channels) * factor**2, width, 1)
        self.middle = nn.Conv2d(width, width, 3, padding=1)
        self.last = nn.Conv2d(width, channels * factor**2 + 1, 1)
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)

    def means(self, images: Tensor) -> Tensor:
        """Of each square. Those at the right and the bottom may be cut short."""
        return F.avg_pool2d(images, self.factor, ceil_mode=True)

    def forward(
        self, means: Tensor, noisy: Tensor, sigma: Tensor, given: Tensor | None = None
    ) -> Tensor:
        """The clean pictures whose squares have these `means`.

        `noisy` is x + σ · ε, and σ is (B,). `given` is an aligned picture, such as a condition.
        """
        (height, width), factor = noisy.shape[2:], self.factor
        fine = noisy - self._repeated(self.means(noisy), noisy)
        fine = fine * _SPREAD / (_SPREAD**2 + sigma.view(-1, 1, 1, 1) ** 2)  # a Wiener filter
        whole = fine if given is None else torch.cat([fine, given], dim=1)
        squares = F.pixel_unshuffle(F.pad(whole, (0, -width % factor, 0, -height % factor)), factor)
        h = torch.cat([means, squares], dim=1).contiguous(memory_format=torch.channels_last)
        h = self.last(F.silu(self.middle(F.silu(self.first(h))))).to(noisy.dtype)
        # The first channel lets the noisy pixels through, which so narrow a head could not carry.
        detail = F.pixel_shuffle(h[:, 1:], factor)[..., :height, :width]
        detail = torch.addcmul(detail, self._repeated(h[:, :1], noisy), fine)
        smooth = F.interpolate(means.to(noisy.dtype), scale_factor=factor, mode="bicubic")
        clean = smooth[..., :height, :width] + _SPREAD * detail
        return clean + self._repeated(means - self.means(clean), noisy)

    def _repeated(self, means: Tensor, like: Tensor) -> Tensor:
        return F.interpolate(means, scale_factor=self.factor)[..., : like.shape[2], : like.shape[3]]
