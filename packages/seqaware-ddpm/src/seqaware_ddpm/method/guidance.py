"""Steering the sampler: autoguidance (Karras et al., 2024) and SDEdit (Meng et al., 2022).

The first steers away from the same model, less trained. The second redraws a known image.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from seqaware_ddpm.method.objective import NoisePredictor

PREFIX = "guide."


def guided(
    model: NoisePredictor, guide: NoisePredictor, scale: float, first_unguided_time: int
) -> NoisePredictor:
    def predict(x: Tensor, t: Tensor) -> Tensor:
        if t[0] >= first_unguided_time:  # a sampler's batch has one time
            return model(x, t)
        weak = guide(x, t)
        return weak + scale * (model(x, t) - weak)

    return predict


class Guide:
    """Keeps a run's weights of one early step in `network`, whose weights are all 0 until then."""

    def __init__(self, network: nn.Module | None) -> None:
        self.network = network
        self.parts = {} if network is None else {"guide": network.requires_grad_(False).eval()}
        """What a checkpoint holds of it: nothing, in a run without guidance."""
        self.prefixes = dict.fromkeys(self.parts, PREFIX)
        for weight in () if network is None else network.parameters():
            nn.init.zeros_(weight)

    @torch.no_grad()
    def keep(self, average: Callable[[], nn.Module]) -> None:
        if self.network is not None:
            weights = average().state_dict()
            for name, weight in self.network.named_parameters():
                weight.copy_(weights[name])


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
