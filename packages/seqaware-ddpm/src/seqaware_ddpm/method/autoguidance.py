"""Autoguidance (Karras et al., 2024): sampling steers away from the same model, less trained."""

from collections.abc import Callable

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
    """Keeps a run's weights of one `step` in `network`, whose weights are all 0 until then."""

    def __init__(self, network: nn.Module | None, step: int) -> None:
        self.network, self._step = network, step
        self.parts = {} if network is None else {"guide": network.requires_grad_(False).eval()}
        """What a checkpoint holds of it: nothing, in a run without guidance."""
        self.prefixes = dict.fromkeys(self.parts, PREFIX)
        for weight in () if network is None else network.parameters():
            nn.init.zeros_(weight)

    @torch.no_grad()
    def update(self, step: int, average: Callable[[], nn.Module]) -> None:
        if self.network is not None and step == self._step:
            weights = average().state_dict()
            for name, weight in self.network.named_parameters():
                weight.copy_(weights[name])
