"""The U-Net's layers. Activations are (B, H, W, C), the layout that its linear layers read."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional


def on_planes(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a layer that wants (B, C, H, W). It gets a channels-last view, not a copy."""
    return layer(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class Block(nn.Module):
    """A ConvNeXt block whose norm is modulated by the pooled text and the time."""

    def __init__(self, width: int, condition_width: int, skip_width: int, init_scale: float):
        super().__init__()
        self.gamma = nn.Parameter(torch.full((width,), 1e-6))
        self.depthwise = nn.Sequential(
            nn.ReflectionPad2d(1), nn.Conv2d(width, width, 3, groups=width)
        )
        self.ln = _ModulatedNorm(width)
        contract = nn.Linear(4 * width, width)
        self.channelwise = nn.Sequential(
            nn.Linear(width + skip_width, 4 * width), nn.Mish(), contract
        )
        self.cond_mapper = nn.Linear(condition_width, width)
        with torch.no_grad():
            contract.weight.mul_(init_scale)

    def forward(self, x: Tensor, condition: Tensor, skip: Tensor | None = None) -> Tensor:
        """`condition` is (B, 1, 1, W), or (B, h, w, W) where the prompt differs by region."""
        # Mapped before it is spread over the grid: both are linear, so the order is free.
        modulation = self.cond_mapper(condition)
        if modulation.shape[1:3] not in ((1, 1), x.shape[1:3]):
            modulation = on_planes(
                lambda planes: functional.interpolate(planes, x.shape[1:3], mode="bilinear"),
                modulation,
            )
        h = self.ln(on_planes(self.depthwise, x), modulation)
        if skip is not None:
            h = torch.cat([h, skip], dim=-1)
        return x + self.gamma * self.channelwise(h)

    @torch.no_grad()
    def start_open(self) -> None:
        """Initial values with which the block acts from the first step."""
        for parameter in (self.gamma, self.ln.gamma, self.ln.beta):
            parameter.fill_(1)
        self.cond_mapper.bias.fill_(0.5)
        cast(nn.Linear, self.channelwise[2]).reset_parameters()


class _ModulatedNorm(nn.Module):
    """One vector both scales and shifts."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.randn(1, 1, 1))
        self.beta = nn.Parameter(torch.randn(1, 1, 1))
        self.ln = nn.LayerNorm(width, eps=1e-6)

    def forward(self, x: Tensor, modulation: Tensor) -> Tensor:
        return (self.gamma * modulation) * self.ln(x) + self.beta * modulation


class Transformer(nn.Module):
    """Attention over the grid and to the caption's tokens, as in Stable Diffusion 1."""

    def __init__(self, width: int, context_width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(32, width, eps=1e-6)
        self.proj_in = nn.Conv2d(width, width, 1)
        self.transformer_blocks = nn.ModuleList(
            _TransformerLayer(width, context_width, heads) for _ in range(depth)
        )
        self.proj_out = nn.Conv2d(width, width, 1)
        for parameter in self.proj_out.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, sequence: Tensor) -> Tensor:
        h = pointwise(self.proj_in, on_planes(self.norm, x)).flatten(1, 2)
        for layer in self.transformer_blocks:
            h = layer(h, sequence)
        return x + pointwise(self.proj_out, h).view(x.shape)


def pointwise(convolution: nn.Conv2d, x: Tensor) -> Tensor:
    """A 1×1 convolution over the last axis."""
    return functional.linear(x, convolution.weight.flatten(1), convolution.bias)


class _TransformerLayer(nn.Module):
    def __init__(self, width: int, context_width: int, heads: int) -> None:
        super().__init__()
        self.attn1 = _Attention(width, width, heads)
        self.ff = _FeedForward(width)
        self.attn2 = _Attention(width, context_width, heads)
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width) for _ in range(3))

    def forward(self, x: Tensor, sequence: Tensor) -> Tensor:
        normed = self.norm1(x)
        x = x + self.attn1(normed, normed)
        x = x + self.attn2(self.norm2(x), sequence)
        return x + self.ff(self.norm3(x))


class _Attention(nn.Module):
    def __init__(self, width: int, context_width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_q = nn.Linear(width, width, bias=False)
        self.to_k = nn.Linear(context_width, width, bias=False)
        self.to_v = nn.Linear(context_width, width, bias=False)
        self.to_out = nn.Sequential(nn.Linear(width, width))

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        q, k, v = (
            rows.unflatten(-1, (self.heads, -1)).transpose(1, 2)  # (B, heads, L, C / heads)
            for rows in (self.to_q(x), self.to_k(context), self.to_v(context))
        )
        mixed = functional.scaled_dot_product_attention(q, k, v)
        return self.to_out(mixed.transpose(1, 2).flatten(2))


class _FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        # The empty slot, once a dropout of 0, keeps the last layer's key.
        self.net = nn.Sequential(_GatedGELU(width), nn.Identity(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)


class _GatedGELU(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj = nn.Linear(width, 8 * width)

    def forward(self, x: Tensor) -> Tensor:
        values, gates = self.proj(x).chunk(2, dim=-1)
        return values * functional.gelu(gates)
