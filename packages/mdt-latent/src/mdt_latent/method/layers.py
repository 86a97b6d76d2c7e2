"""The parts of DiT (Peebles and Xie, 2023). Attribute names are the checkpoints' keys."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mdt_latent.method.token_dropping import padded

_TIME_FEATURES = 256
_STEM_WIDTH = 12


def position_table(grid: tuple[int, int], width: int, spacing: float = 1) -> nn.Parameter:
    """(1, tokens, width): sines and cosines of the column, then of the row. Never trained."""
    rows, columns = grid
    rates = 10_000 ** -(torch.arange(width // 4, dtype=torch.float64) / (width // 4))
    angles = spacing * torch.arange(max(grid), dtype=torch.float64)[:, None] * rates
    line = torch.cat([angles.sin(), angles.cos()], dim=1)
    across, down = line[:columns].repeat(rows, 1), line[:rows].repeat_interleave(columns, dim=0)
    table = torch.cat([across, down], dim=1)
    return nn.Parameter(table.float()[None], requires_grad=False)


def modulate(h: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(h, h.shape[-1:], eps=1e-6), 1 + scale)


class PatchEmbedder(nn.Module):
    def __init__(self, channels: int, width: int, patch_size: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(channels, width, patch_size, stride=patch_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(padded(x, self.proj.stride[0])).flatten(2).mT.contiguous()  # (B, L, D)


class PictureEmbedder(nn.Module):
    """A condition (B, C, H, W) as tokens, whose sum with the input's joins the two pictures.

    A convolution first lets it tell colours and edges apart. Without biases, zeros are no picture.
    """

    def __init__(self, channels: int, width: int, patch_size: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(channels, _STEM_WIDTH, 3, padding=1, bias=False)
        self.proj = nn.Conv2d(channels + _STEM_WIDTH, width, patch_size, patch_size, bias=False)

    def forward(self, pictures: Tensor) -> Tensor:
        pictures = padded(pictures, self.proj.stride[0]).contiguous(
            memory_format=torch.channels_last
        )
        features = torch.cat([pictures, F.silu(self.stem(pictures))], dim=1)
        return self.proj(features).flatten(2).mT


class TimeEmbedder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(_TIME_FEATURES, width), nn.SiLU(), nn.Linear(width, width)
        )

    def forward(self, t: Tensor) -> Tensor:
        half = _TIME_FEATURES // 2
        rates = torch.exp(-math.log(10_000) * torch.arange(half, device=t.device) / half)
        angles = t.float()[:, None] * rates
        return self.mlp(torch.cat([angles.cos(), angles.sin()], dim=1))


class LabelEmbedder(nn.Module):
    def __init__(self, num_classes: int, width: int) -> None:
        super().__init__()
        self.embedding_table = nn.Embedding(num_classes + 1, width)  # the last row is "no class"

    def forward(self, labels: Tensor) -> Tensor:
        return self.embedding_table(labels)


class VectorEmbedder(nn.Sequential):
    """For a caption's or an image's vector, in the place of a table of classes."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__(nn.Linear(inputs, 2 * width), nn.SiLU(), nn.Linear(2 * width, width))

    def reset_parameters(self) -> None:
        """So that vectors with entries of about 1 count from the first step."""
        for name, parameter in self.named_parameters():
            if name.endswith("weight"):
                nn.init.normal_(parameter, std=parameter.shape[1] ** -0.5)


def no_condition(t: Tensor, num_classes: int, condition_width: int) -> Tensor:
    """The labels that stand for none, for a batch of times: the last class, or zero vectors."""
    if condition_width:
        return torch.zeros(t.shape[0], condition_width, device=t.device)
    return torch.full_like(t, num_classes, dtype=torch.int64)


def drop_condition(labels: Tensor, drop: Tensor, num_classes: int) -> Tensor:
    """Likewise for the samples where `drop` (B,) is true."""
    if labels.is_floating_point():
        return labels.masked_fill(drop.view(-1, *[1] * (labels.ndim - 1)), 0)
    return labels.masked_fill(drop, num_classes)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, h: Tensor) -> Tensor:
        parts = self.qkv(h).unflatten(2, (3, self.heads, -1)).unbind(2)
        q, k, v = (part.transpose(1, 2) for part in parts)  # (B, heads, L, D / heads)
        return self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, inner)
        self.act = nn.GELU(approximate="tanh")
        self.fc2 = nn.Linear(inner, width)

    def forward(self, h: Tensor) -> Tensor:
        return self.fc2(self.act(self.fc1(h)))


class Block(nn.Module):
    """A transformer block whose norms and residual gates follow the condition `c` (B, 1, D)."""

    def __init__(self, width: int, heads: int, mlp_ratio: float, condition_width: int) -> None:
        super().__init__()
        self.attn = Attention(width, heads)
        self.mlp = Mlp(width, int(width * mlp_ratio))
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), nn.Linear(condition_width, 6 * width))

    def forward(self, h: Tensor, c: Tensor) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.adaLN_modulation(c).chunk(6, dim=2)
        h = torch.addcmul(h, gate1, self.attn(modulate(h, shift1, scale1)))
        return torch.addcmul(h, gate2, self.mlp(modulate(h, shift2, scale2)))


class Projection(nn.Module):
    """A modulated norm and a linear map: into the decoder, and out to patches."""

    def __init__(self, width: int, out_width: int, condition_width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, out_width)
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), nn.Linear(condition_width, 2 * width))

    def forward(self, h: Tensor, c: Tensor) -> Tensor:
        return self.linear(modulate(h, *self.adaLN_modulation(c).chunk(2, dim=2)))
