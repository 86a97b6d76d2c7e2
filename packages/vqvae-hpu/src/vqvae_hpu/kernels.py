"""torch's convolution and group norm, with faster ways to the same result on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn

from vqvae_hpu import winograd


def is_tuned_for(x: Tensor) -> bool:
    """Eager float32 on a CPU. Everywhere else, torch's own kernels and layouts are used."""
    is_eager = not torch.compiler.is_compiling()
    return (
        is_eager and x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    )


def in_fast_layout(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if is_tuned_for(x) else x


class Conv3x3(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        if is_tuned_for(x) and winograd.pays(x, self.weight):
            return winograd.Convolution.apply(x, self.weight, self.bias)
        if is_tuned_for(x) and x.numel() < self.weight.numel():  # rearrange the smaller of the two
            return in_fast_layout(super().forward(x.contiguous()))
        return super().forward(x)


class GroupNorm(nn.GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        if is_tuned_for(x):
            return _ChannelsLastNorm.apply(x, self.weight, self.bias, self.num_groups, self.eps)
        return super().forward(x)


class _ChannelsLastNorm(torch.autograd.Function):
    """With few channels to a group, torch's own backward pass is several times slower."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Any:
        centred = x - _group_mean(x.mean((2, 3), keepdim=True), groups)
        y = centred.square()
        scale = (_group_mean(y.mean((2, 3), keepdim=True), groups) + eps).rsqrt()
        ctx.groups = groups
        ctx.save_for_backward(centred, scale, weight[:, None, None])
        return torch.addcmul(bias[:, None, None], centred, scale * weight[:, None, None], out=y)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> Any:
        centred, scale, weight = ctx.saved_tensors
        of_x = centred * slope
        of_weight = of_x.sum((2, 3), keepdim=True) * scale  # these two for each image
        of_bias = slope.sum((2, 3), keepdim=True)
        share = -scale * weight / centred[0, 0].numel()
        by_mean, by_variance = (_group_mean(share * x, ctx.groups) for x in (of_bias, of_weight))
        torch.addcmul(by_mean, centred, by_variance * scale, out=of_x).addcmul_(
            slope, scale * weight
        )
        return of_x, of_weight.sum(0).flatten(), of_bias.sum(0).flatten(), None, None


def _group_mean(x: Tensor, groups: int) -> Tensor:
    """Each channel's value in (B, C, 1, 1) replaced by the mean of its group."""
    grouped = x.reshape(len(x), groups, -1)
    return grouped.mean(2, keepdim=True).expand_as(grouped).reshape(x.shape)
