"""The sequence-aware loss of "On Inference Stability for Diffusion Models" (AAAI 2024)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from gencore import UserError
from seqaware_ddpm.method.checks import check_objective
from seqaware_ddpm.method.noise_schedule import alpha_bars, antithetic_timesteps

NoisePredictor = Callable[..., Tensor]  # of noisy images and their times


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
    weights: Tensor | None = None,
) -> Losses:
    """The same for a loop that has checked its settings. K is `len(noise)`.

    `weights` (T,) multiply both terms of each image, by its leading time.
    """
    times = t - torch.arange(len(noise), device=t.device)[:, None]  # (K, B)
    exists, times = (times >= 0)[..., None, None, None], times.clamp(min=0)
    alpha_bar = alphas_cumprod[times][..., None, None, None]
    noisy = alpha_bar.sqrt() * x0 + (1 - alpha_bar).sqrt() * noise

    # No norm mixes samples, so the K passes are one batch.
    predicted = model(noisy.flatten(0, 1), times.flatten()).view_as(noise)
    errors = (noise - predicted) * exists
    if weights is not None:
        errors = errors * weights[t].sqrt()[:, None, None, None]
    mse = _mean_square_norm(errors[0])
    sa = _mean_square_norm(errors.mean(0)) if lamda else torch.zeros_like(mse)
    return Losses(mse + lamda * sa, mse, sa)


def min_snr_weights(alphas_cumprod: Tensor, gamma: float) -> Tensor:
    """(T,): min(SNR, γ) / SNR, for the squared error of the noise (Hang et al., 2023)."""
    return (gamma * (1 / alphas_cumprod - 1)).clamp(max=1)


@dataclass(frozen=True)
class SequenceObjective:
    """Draws times and noise, and returns the loss with its terms."""

    alphas_cumprod: Tensor
    num_consecutive_steps: int = 2
    lamda: float = 1.0
    weights: Tensor | None = None
    augment: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None
    """Gives transformed images, and labels that tell the network how."""

    def __call__(self, model: NoisePredictor, x0: Tensor) -> dict[str, Tensor]:
        count = len(self.alphas_cumprod)
        copies = passes(self.num_consecutive_steps, self.lamda)
        if self.augment:
            x0, labels = self.augment(x0)
            model = partial(model, augment_labels=labels.repeat(copies, 1))
        noise = torch.randn(copies, *x0.shape, device=x0.device)
        draws = torch.randint(count, (len(x0) // 2 + 1,), device=x0.device)
        t = antithetic_timesteps(draws, len(x0), count)
        losses = sequence_losses(model, x0, t, noise, self.alphas_cumprod, self.lamda, self.weights)
        # Without λ, the passes that `sa` needs were not made.
        return {"loss": losses.loss, "mse": losses.mse} | ({"sa": losses.sa} if self.lamda else {})


def _mean_square_norm(errors: Tensor) -> Tensor:
    return errors.square().sum((1, 2, 3)).mean()
