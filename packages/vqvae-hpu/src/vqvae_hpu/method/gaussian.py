"""The bottleneck of a variational autoencoder, as in latent diffusion (Rombach et al., 2022)."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from vqvae_hpu.method.quantizer import Quantized

_DECAY = 0.95


class GaussianBottleneck(nn.Module):
    """Stands in a quantizer's place. Its one map of "tokens" is the latent itself, (B, C, P, P)."""

    has_unused_phi = False
    moments: Tensor
    """Running means of 1, z and z² over all ranks, from which `statistics` follow."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("moments", torch.zeros(3))

    def forward(self, f: Tensor, *, count: bool = True) -> Quantized:
        """f is the mean, then the log-variance. Only training draws; the loss is the mean KL."""
        mean, log_variance = f.float().chunk(2, dim=1)
        log_variance, z = log_variance.clamp(-30, 20), mean
        if self.training and count:
            z = mean + (log_variance / 2).exp() * torch.randn_like(mean)
            self._measure(z.detach())
        kl = (mean.square() + log_variance.exp() - 1 - log_variance).mean() / 2
        return Quantized(z.to(f.dtype), kl, [z])

    def embed(self, tokens: Sequence[Tensor]) -> Tensor:
        return tokens[0]

    def embed_scales(self, tokens: Sequence[Tensor]) -> list[Tensor]:
        return list(tokens)

    def statistics(self) -> tuple[float, float]:
        """The mean and the standard deviation of the latents in the last steps of training."""
        _, mean, square = (self.moments / self.moments[0]).tolist()
        return mean, (square - mean**2) ** 0.5

    def _measure(self, z: Tensor) -> None:
        moments = torch.stack([z.new_ones(()), z.mean(), z.square().mean()])
        if dist.is_available() and dist.is_initialized() and not z.is_meta:
            dist.all_reduce(moments)
        mixed = _DECAY * self.moments + moments
        self.moments.copy_(torch.where(mixed.isfinite().all(), mixed, self.moments))
