"""The CPU kernels that save a tenth or more of a training step: see docs/performance.md."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)


def swap_in_cpu_kernels(model: M) -> M:
    """Change `model` in place. Its modules, parameters, state-dict keys and hooks all stay.

    Activations become channels-last after its first convolution, and Mish uses one sigmoid. Each
    kernel looks at its input when called, so the model may still move to another device.
    """
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    if first is not None:
        first.register_forward_hook(_channels_last)
    for layer in model.modules():
        if type(layer) is nn.Mish:
            layer.__class__ = SigmoidMish
    return model


def is_tuned_for(x: Tensor) -> bool:
    """Eager float32 on a CPU, outside `torch.func`. Everything else gets torch's own kernels."""
    is_plain = _is_eager() and not torch.is_autocast_enabled("cpu")
    return is_plain and x.is_cpu and x.dtype == torch.float32


def _channels_last(_layer: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    """oneDNN works in this layout, and so does cuDNN in half precision. Later layers keep it."""
    is_half = output.element_size() == 2 and (output.is_cpu or output.is_cuda)
    if is_tuned_for(output) or (is_half and _is_eager()):
        return output.contiguous(memory_format=torch.channels_last)
    return output


def _is_eager() -> bool:
    return not (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active())


class SigmoidMish(nn.Mish):
    """torch's CPU kernel spends its time on log1p and tanh, which one sigmoid can replace."""

    def forward(self, input: Tensor) -> Tensor:
        if not is_tuned_for(input):
            return super().forward(input)
        return _Mish.apply(input) if input.requires_grad else _gate(input.sigmoid()).mul_(input)


def _gate(p: Tensor) -> Tensor:
    """tanh(softplus(x)) = q / (2 − q), where q = p · (2 − p) and p = sigmoid(x)."""
    q = (2 - p).mul_(p)
    return q.div_(2 - q)


class _Mish(torch.autograd.Function):
    """Saves its derivative in place of its input, so the backward pass is one product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        p = x.sigmoid()
        gate = _gate(p)
        gate_derivative = p.addcmul_(p * gate, gate, value=-1)  # p · (1 − gate²)
        ctx.save_for_backward(gate_derivative.mul_(x).add_(gate))
        return gate.mul_(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (derivative,) = ctx.saved_tensors
        return grad * derivative
