"""Mish (Misra, 2019), x · tanh(softplus(x)), in a form that a CPU computes several times faster."""

from typing import Any

import torch
from torch import Tensor, nn


class Mish(nn.Module):
    """torch's CPU kernel spends its time on log1p and tanh, which one sigmoid can replace."""

    def forward(self, x: Tensor) -> Tensor:
        if x.device.type != "cpu" or x.dtype != torch.float32:
            return nn.functional.mish(x)
        return _Mish.apply(x) if x.requires_grad else _gate(x.sigmoid()).mul_(x)


def _gate(p: Tensor) -> Tensor:
    """tanh(softplus(x)) = q / (2 − q), where q = p · (2 − p) and p = sigmoid(x)."""
    q = (2 - p).mul_(p)
    return q.div_(2 - q)


class _Mish(torch.autograd.Function):
    """Keeps its slope in place of its input, so the backward pass is one product."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        p = x.sigmoid()
        gate = _gate(p)
        gate_slope = p.addcmul_(p * gate, gate, value=-1)  # p · (1 − gate²)
        context.save_for_backward(gate_slope.mul_(x).add_(gate))
        return gate.mul_(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> Tensor:
        (slope,) = context.saved_tensors
        return gradient * slope
