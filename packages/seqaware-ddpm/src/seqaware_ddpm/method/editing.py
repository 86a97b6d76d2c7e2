"""Redrawing an image from a noisy copy (SDEdit; Meng et al., 2022), wholly or inside a mask."""

from dataclasses import dataclass

import torch
from torch import Tensor

from seqaware_ddpm.method.objective import NoisePredictor


@dataclass(frozen=True)
class KnownImage:
    x0: Tensor
    """(1, C, S, S)."""
    free: Tensor
    """bool (1, 1, S, S): where to draw."""
    from_scratch: bool
    """Whether the free part starts as noise alone."""

    def start(self, noise: Tensor, alpha_bar: float) -> Tensor:
        noisy = alpha_bar**0.5 * self.x0 + (1 - alpha_bar) ** 0.5 * noise
        return torch.where(self.free, noise, noisy) if self.from_scratch else noisy

    def guide(self, model: NoisePredictor, alphas_cumprod: Tensor) -> NoisePredictor:
        """Outside the mask, the noise is not predicted but known. Any sampler then keeps x0."""

        def predict(x: Tensor, t: Tensor) -> Tensor:
            alpha_bar = alphas_cumprod[t][:, None, None, None]
            known = (x - alpha_bar.sqrt() * self.x0) / (1 - alpha_bar).sqrt()
            return torch.where(self.free, model(x, t), known)

        return predict
