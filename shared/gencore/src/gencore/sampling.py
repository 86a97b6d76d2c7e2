"""A multistep solver for diffusion and flow models, which needs few calls of the network."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

__all__ = ["ipndm_sample"]

# Adams-Bashforth weights of the newest slopes, by how many there are.
_WEIGHTS = (
    (1,),
    (3 / 2, -1 / 2),
    (23 / 12, -16 / 12, 5 / 12),
    (55 / 24, -59 / 24, 37 / 24, -9 / 24),
)


@torch.no_grad()
def ipndm_sample(
    denoise: Callable[[Tensor, float], Tensor], x: Tensor, sigmas: Sequence[float]
) -> Tensor:
    """iPNDM (Zhang and Chen, 2023): follow dx/dσ = (x − D(x, σ)) / σ down the `sigmas`.

    `x` is clean data plus noise of deviation `sigmas[0]`, and `denoise(x, σ)` estimates the clean
    data. It is called once for each level but the last. The weights are fixed, so the levels
    should be spaced smoothly, as EDM's are. A last step to 0 gives the estimate itself.
    """
    slopes: list[Tensor] = []
    for sigma, next_sigma in pairwise(sigmas):
        slopes = [(x - denoise(x, sigma)) / sigma, *slopes[:3]]
        weights = _WEIGHTS[len(slopes) - 1 if next_sigma else 0]
        for weight, slope in zip(weights, slopes, strict=False):
            x = x + (next_sigma - sigma) * weight * slope
    return x
