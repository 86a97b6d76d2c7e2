"""torch's group norm, also in the layout in which a CPU's convolutions are fastest."""

from typing import Any

import torch
from torch import Tensor, nn

from gencore.layers import is_tuned_for


def in_fast_layout(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if is_tuned_for(x) else x.contiguous()


class GroupNorm(nn.GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        x = in_fast_layout(x)
        if is_tuned_for(x):
            return ChannelsLastNorm.apply(x, self.weight, self.bias, self.num_groups, self.eps)
        return super().forward(x)


class ChannelsLastNorm(torch.autograd.Function):
    """In this layout, torch's own loses digits far from 0, and has a slow backward pass."""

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
