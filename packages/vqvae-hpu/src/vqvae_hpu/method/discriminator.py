"""The PatchGAN discriminator (Isola et al., 2017)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class PatchDiscriminator(nn.Module):
    """A logit for each patch: (B, 1, 30, 30) for 256 px and three layers."""

    def __init__(self, ndf: int = 64, n_layers: int = 3) -> None:
        super().__init__()
        widths = [ndf * min(2**layer, 8) for layer in range(n_layers + 1)]
        self.main = nn.Sequential(nn.Conv2d(3, ndf, 4, 2, 1), nn.LeakyReLU(0.2))
        for layer in range(1, n_layers + 1):
            stride = 2 if layer < n_layers else 1
            self.main.append(nn.Conv2d(widths[layer - 1], widths[layer], 4, stride, 1, bias=False))
            self.main.append(nn.BatchNorm2d(widths[layer])).append(nn.LeakyReLU(0.2))
        self.main.append(nn.Conv2d(widths[-1], 1, 4, 1, 1))
        for module in self.main:
            if isinstance(module, nn.Conv2d | nn.BatchNorm2d):
                nn.init.normal_(module.weight, float(isinstance(module, nn.BatchNorm2d)), 0.02)

    def forward(self, x: Tensor) -> Tensor:
        return self.main(x)


class DiscriminatorPass(nn.Module):
    """All of a step's discriminator calls as one forward pass, which is what DDP expects."""

    def __init__(self, discriminator: PatchDiscriminator) -> None:
        super().__init__()
        self.discriminator = discriminator

    def forward(self, *groups: Sequence[Tensor]) -> list[Tensor]:
        """Each group's mean logit map. Batches go in apart: joining them changes BatchNorm."""
        logits = [[self.discriminator(batch).float() for batch in group] for group in groups]
        return [sum(maps[1:], maps[0]) / len(maps) for maps in logits]

    @torch.no_grad()
    def forget_overflow(self) -> None:
        """A skipped batch may have spoiled the running statistics, which training never reads."""
        for statistics in self.buffers():
            statistics.nan_to_num_(0.0, 0.0, 0.0)
