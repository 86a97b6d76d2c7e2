"""Cross-entropy with label smoothing, that makes a single tensor of the logits' size."""

from typing import Any

import torch
from torch import Tensor


class SmoothedCrossEntropy(torch.autograd.Function):
    """The mean of `F.cross_entropy` over float32 rows (N, K), with targets (N,)."""

    @staticmethod
    def forward(context: Any, rows: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        log_p = rows.log_softmax(1)
        context.save_for_backward(log_p, targets[:, None])
        context.smoothing = smoothing
        right = log_p.gather(1, targets[:, None]).mean()
        return -torch.lerp(right, log_p.mean(), smoothing) if smoothing else -right

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """(p − the smoothed target) / N, written over log p."""
        (log_p, targets), smoothing = context.saved_tensors, context.smoothing
        slope = log_p.exp_().sub_(smoothing / log_p.shape[1])
        slope.scatter_(1, targets, slope.gather(1, targets) - (1 - smoothing))
        return slope.mul_(gradient / len(slope)), None, None
