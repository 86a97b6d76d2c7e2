"""The CPU kernels that save a tenth or more of a training step; smaller gains are not worth one."""

from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gencore.layers.winograd import convolve_tiles, convolve_whole, factors_for_tiles

M = TypeVar("M", bound=nn.Module)
_BF16 = torch.bfloat16
_MOST_KEYS = 512  # unfused attention keeps a weight for every pair of tokens


def swap_in_cpu_kernels(model: M) -> M:
    """Change `model` in place. Its modules, parameters, state-dict keys and hooks all stay.

    Activations become channels-last after its first convolution, Mish uses one sigmoid, and wide
    convolutions over small grids are trained in Winograd's form. A layer's `attend_normed` is
    unfused in bfloat16. Each kernel looks at its input, so the model may still move to a GPU.
    """
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    if first is not None:
        first.register_forward_hook(_channels_last)
    for layer in model.modules():
        if type(layer) is nn.Mish:
            layer.__class__ = SigmoidMish
        elif _suits_winograd(layer, fewest_channels=64):
            layer.__class__ = TrainedWinogradConv
        elif hasattr(layer, "attend_normed"):
            vars(layer)["attend_normed"] = _attend_normed
    return model


def swap_in_winograd(network: M) -> M:
    """Change `network` in place. Its weights must not change once it has been called."""
    for layer in network.modules():
        if _suits_winograd(layer, fewest_channels=128):
            layer.__class__ = FrozenWinogradConv
    return network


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


def _attend_normed(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The fused backward pass is up to 4 times as slow. Only bounded logits bear this rounding."""
    if v.is_cpu and v.dtype == _BF16 and v.requires_grad and v.shape[2] <= _MOST_KEYS:
        return ((q * q.shape[3] ** -0.5) @ k.mT).softmax(dim=3) @ v
    return F.scaled_dot_product_attention(q, k, v)


def _is_eager() -> bool:
    return not (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active())


def _suits_winograd(layer: nn.Module, fewest_channels: int) -> bool:
    """With fewer channels, the transforms cost more than they save."""
    if type(layer) is not nn.Conv2d or min(layer.weight.shape[:2]) < fewest_channels:
        return False
    form = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups
    return form == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and layer.padding_mode == "zeros"


def _with_bias(output: Tensor, bias: Tensor | None) -> Tensor:
    return output if bias is None else output.add_(bias[:, None, None])


class TrainedWinogradConv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        is_trained = torch.is_grad_enabled() and self.weight.requires_grad
        if is_trained and is_tuned_for(input) and input.ndim == 4:
            # The pictures' transforms grow with their area, and the weights' must serve many tiles.
            area, channels = input.shape[2] * input.shape[3], min(self.weight.shape[:2])
            if 16 <= area <= 4 * channels and len(input) * area >= 512:
                return _with_bias(convolve_whole(input, self.weight), self.bias)
        return super().forward(input)


class FrozenWinogradConv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        if input.requires_grad or self.weight.requires_grad:
            return super().forward(input)
        if is_tuned_for(input):
            return _with_bias(convolve_tiles(input, *self._factors), self.bias)
        is_bf16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == _BF16
        if is_bf16 and input.is_cpu and _is_eager():
            return self._conv_forward(input, self._in_bf16, self.bias)
        return super().forward(input)

    @cached_property
    def _in_bf16(self) -> Tensor:
        """Autocast would convert a frozen weight at every call, which takes a fifth of the time."""
        return self.weight.to(_BF16, memory_format=torch.channels_last)

    @cached_property
    def _factors(self) -> tuple[Tensor, Tensor, Tensor]:
        return factors_for_tiles(self.weight)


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
