"""Muon (Jordan et al., 2024), with which the demo's network learns more in its few minutes."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gencore.training.parallel import shard_like, whole

_MAX_IMAGE_CHANNELS = 3


class Muon(torch.optim.Adam):
    """Orthogonalised momentum for hidden convolutions, and Adam for everything else.

    torch's own Muon takes only matrices, and works in bfloat16, which is slow on most CPUs.
    """

    def __init__(self, parameters: Iterable[Tensor], **settings: Any) -> None:
        super().__init__(parameters, **settings)
        self._kernels = [
            weight
            for weight in self.param_groups[0]["params"]
            if weight.ndim == 4 and min(weight.shape[:2]) > _MAX_IMAGE_CHANNELS
        ]

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        momentum, lr = group["betas"][0], group["lr"]
        for weight in self._kernels:
            gradient, weight.grad = weight.grad, None  # so Adam passes over it
            if not (state := self.state[weight]):
                state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
            ahead = gradient.lerp(state["exp_avg"].lerp_(gradient, 1 - momentum), momentum)
            update = _orthogonalised(whole(ahead).flatten(1))
            # Gives the update the typical size of Adam's, so that one rate serves both.
            size = 0.2 * math.sqrt(max(update.shape))
            weight.mul_(1 - lr * group["weight_decay"])
            weight.sub_(shard_like(update.reshape(weight.shape), weight), alpha=lr * size)
        super().step()


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring every singular value near 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
