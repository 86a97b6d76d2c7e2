"""The sequence-aware loss of "On Inference Stability for Diffusion Models" (AAAI 2024)."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gencore import UserError
from seqaware_ddpm.method.checks import check_objective
from seqaware_ddpm.method.noise_schedule import alpha_bars

NoisePredictor = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Losses:
    loss: Tensor
    """mse + λ · sa."""
    mse: Tensor
    """DDPM's loss at time t, summed over channels and pixels."""
    sa: Tensor
    """The same for the mean of the errors at t, t − 1, … t − K + 1. It is 0 if λ is."""


def passes(num_consecutive_steps: int, lamda: float) -> int:
    """How many noisy copies of each image the loss needs."""
    return num_consecutive_steps if lamda else 1


def sequence_aware_loss(
    model: NoisePredictor,
    x0: Tensor,
    t: Tensor,
    noise: Tensor,
    betas: Tensor,
    *,
    num_consecutive_steps: int = 2,
    lamda: float = 1.0,
) -> Losses:
    """The loss on clean images x0 (B, C, S, S); row k of `noise` is added at time t − k."""
    check_objective(num_consecutive_steps, lamda, len(betas))
    count = passes(num_consecutive_steps, lamda)
    if noise.shape[1:] != x0.shape or len(noise) < count:
        raise UserError(f"`noise` must have shape {(count, *x0.shape)}, not {tuple(noise.shape)}.")
    return sequence_losses(model, x0, t, noise[:count], alpha_bars(betas), lamda)


def sequence_losses(
    model: NoisePredictor,
    x0: Tensor,
    t: Tensor,
    noise: Tensor,
    alphas_cumprod: Tensor,
    lamda: float,
) -> Losses:
    """The same for a loop that has checked its settings. K is `len(noise)`."""
    times = t - torch.arange(len(noise), device=t.device)[:, None]  # (K, B)
    exists, times = (times >= 0)[..., None, None, None], times.clamp(min=0)
    alpha_bar = alphas_cumprod[times][..., None, None, None]
    noisy = alpha_bar.sqrt() * x0 + (1 - alpha_bar).sqrt() * noise

    # No norm mixes samples, so the K passes are one batch.
    predicted = model(noisy.flatten(0, 1), times.flatten()).view_as(noise)
    errors = (noise - predicted) * exists
    mse = _mean_square_norm(errors[0])
    sa = _mean_square_norm(errors.mean(0)) if lamda else torch.zeros_like(mse)
    return Losses(mse + lamda * sa, mse, sa)


def _mean_square_norm(errors: Tensor) -> Tensor:
    return errors.square().sum((1, 2, 3)).mean()
