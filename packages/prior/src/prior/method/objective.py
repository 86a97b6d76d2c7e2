"""The cosine noise schedule, the loss, and the learning rate."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

_OFFSET = 0.008
_AT_ZERO = math.cos(math.pi / 2 * _OFFSET / (1 + _OFFSET)) ** 2


@dataclass
class Loss:
    loss: Tensor
    prediction: Tensor


def alpha_bar(t: Tensor) -> Tensor:
    """The share of signal at time t: the cosine schedule of Nichol and Dhariwal (2021), clamped."""
    curve = torch.cos((t + _OFFSET) / (1 + _OFFSET) * (math.pi / 2)) ** 2
    return (curve / _AT_ZERO).clamp(0.0001, 0.9999)


def add_noise(x0: Tensor, t: Tensor, noise: Tensor) -> Tensor:
    signal = alpha_bar(t)[:, None]
    return signal.sqrt() * x0 + (1 - signal).sqrt() * noise


def prior_loss(
    model: nn.Module,
    image: Tensor,
    text: Tensor,
    t: Tensor,
    noise: Tensor,
    drop_text: Tensor | None = None,
) -> Loss:
    """Mean squared error of the predicted noise. Rows in `drop_text` (B,) get zeros for text."""
    if drop_text is not None:
        text = text.masked_fill(drop_text[:, None], 0)
    prediction = model(add_noise(image, t, noise), t, text)
    return Loss(nn.functional.mse_loss(prediction.float(), noise), prediction)


def learning_rate(step: int, *, lr: float = 3e-4, warmup_steps: int = 10_000) -> float:
    """The rate of update number `step`, from 1: a linear rise that starts at 0, then constant."""
    return lr * min((step - 1) / warmup_steps, 1) if warmup_steps else lr
