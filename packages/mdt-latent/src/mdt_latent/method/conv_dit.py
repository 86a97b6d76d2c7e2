"""The network of the preset `modern`: a diffusion transformer with convolutions in its MLPs.

A 3 × 3 convolution over the tokens gives the locality that a small DiT spends most of a short run
learning, so attention is needed only in every second block. All blocks share one adaLN, as in
PixArt-α (Chen et al., 2024).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mdt_latent.method.layers import (
    PatchEmbedder,
    PictureEmbedder,
    Projection,
    VectorEmbedder,
    modulate,
    no_condition,
)
from mdt_latent.method.sizes import check_width, rows_and_columns
from mdt_latent.method.token_dropping import from_patches

_TIME_FEATURES = 64
_AUGMENT_LABEL_COUNT = 9


class Prediction(NamedTuple):
    output: Tensor
    """(B, C, H, W)."""
    early_output: Tensor
    """The same from the first third of the blocks: the weak model of internal guidance."""
    features: Tensor | None
    """(B, L, teacher_width), for REPA, from those blocks too. None outside training."""


class ConvDiT(nn.Module):
    predicts_velocity = True
    """So EDM's `denoise` refuses it."""

    def __init__(
        self,
        input_size: int | Sequence[int] = 32,
        patch_size: int = 4,
        in_channels: int = 3,
        hidden_size: int = 96,
        depth: int = 4,
        num_heads: int = 3,
        mlp_ratio: float = 1.0,
        num_classes: int = 0,
        dropout: float = 0.0,
        teacher_width: int = 0,
        condition_width: int = 0,
        picture_channels: int = 0,
        picture_scale: int = 1,
        coarsening: int = 1,
    ) -> None:
        super().__init__()
        check_width(hidden_size, num_heads)
        self.grid = grid = rows_and_columns(input_size, patch_size * coarsening)
        self.input_size, self.patch_size, self.coarsening = input_size, patch_size, coarsening
        self.in_channels, self.num_classes = in_channels, num_classes
        self.condition_width = condition_width
        self.early_depth, width = math.ceil(depth / 3), hidden_size

        self.pos_embed = nn.Parameter(0.1 * torch.randn(1, math.prod(grid), width))
        self.x_embedder = PatchEmbedder(in_channels, width, patch_size)
        self.t_embedder = nn.Sequential(
            nn.Linear(_TIME_FEATURES + _AUGMENT_LABEL_COUNT, width),
            nn.SiLU(),
            nn.Linear(width, width),
        )
        self.y_embedder: VectorEmbedder | nn.Embedding
        if condition_width:
            self.y_embedder = VectorEmbedder(condition_width, width)
        else:
            self.y_embedder = nn.Embedding(num_classes + 1, width)  # the last row is "no class"
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.blocks = nn.ModuleList(
            Block(width, num_heads if index % 2 else None, int(width * mlp_ratio), dropout, grid)
            for index in range(depth)
        )
        self.early_layer = Projection(width, patch_size**2 * in_channels, width)
        self.final_layer = Projection(width, patch_size**2 * in_channels, width)
        self.projector = TokenConv(width, teacher_width, grid) if teacher_width else None
        self._initialise()
        self.picture_embedder = None
        if picture_channels:
            self.picture_embedder = PictureEmbedder(
                picture_channels, width, picture_scale * patch_size
            )
        self.detail: nn.Module | None = None
        """With a `coarsening`, the head that its maker gives it, as gencore's `DetailHead`."""

    def forward(
        self, x: Tensor, t: Tensor, labels: Tensor | None, augment_labels: Tensor | None = None
    ) -> Prediction:
        """x is (B, C, H, W), and t is ln σ / 4. `labels` are as for `DiT`.

        With a `coarsening`, x and the outputs are means of pixels. flow.py calls `detail` on them.
        """
        h = self.x_embedder(x) + self.pos_embed
        if self.picture_embedder and labels is not None:
            means = F.avg_pool2d(labels, self.coarsening, ceil_mode=True)
            h, labels = h + self.picture_embedder(means), None
        if labels is None:
            labels = no_condition(t, self.num_classes, self.condition_width)
        if augment_labels is None:
            augment_labels = t.new_zeros(t.shape[0], _AUGMENT_LABEL_COUNT)
        angles = t[:, None] * 10 ** torch.linspace(-0.5, 1.3, _TIME_FEATURES // 2, device=t.device)
        c = self.t_embedder(torch.cat([angles.cos(), angles.sin(), augment_labels], dim=1))
        c = (c + self.y_embedder(labels))[:, None]

        modulation = self.adaLN_modulation(c)
        for depth, block in enumerate(self.blocks, start=1):
            h = block(h, modulation)
            if depth == self.early_depth:
                early = h
        output, early_output = (
            from_patches(patches, self.patch_size, x.shape[2:]).clone()  # FSDP warns of views
            for patches in (self.final_layer(h, c), self.early_layer(early, c))
        )
        features = self.projector(early) if self.projector and self.training else None
        return Prediction(output, early_output, features)

    def _initialise(self) -> None:
        if isinstance(self.y_embedder, VectorEmbedder):
            self.y_embedder.reset_parameters()
        else:
            nn.init.normal_(self.y_embedder.weight, std=0.5)
        for name, parameter in self.named_parameters():
            if name.endswith("bias") or name.startswith(("adaLN", "early_layer", "final_layer")):
                nn.init.zeros_(parameter)
            elif name.startswith(("x_embedder", "blocks")) and name.endswith("weight"):
                nn.init.xavier_uniform_(parameter.view(len(parameter), -1))


class Block(nn.Module):
    """Attention, if it has `heads`, and an MLP whose first layer is a convolution."""

    def __init__(
        self, width: int, heads: int | None, inner: int, dropout: float, grid: tuple[int, int]
    ) -> None:
        super().__init__()
        self.modulation_offset = nn.Parameter(torch.zeros((6 if heads else 3) * width))
        self.attn = NormedAttention(width, heads) if heads else None
        self.mlp = nn.Sequential(
            TokenConv(width, inner, grid), nn.SiLU(), nn.Dropout(dropout), nn.Linear(inner, width)
        )

    def forward(self, h: Tensor, modulation: Tensor) -> Tensor:
        own = modulation[..., : len(self.modulation_offset)] + self.modulation_offset
        shift, scale, gate, *of_attention = own.split(h.shape[2], dim=2)
        if self.attn is not None:
            h = torch.addcmul(h, of_attention[2], self.attn(modulate(h, *of_attention[:2])))
        return torch.addcmul(h, gate, self.mlp(modulate(h, shift, scale)))


class NormedAttention(nn.Module):
    """Normalised queries and keys bound the logits, which keeps long runs stable."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.attend_normed = heads, F.scaled_dot_product_attention
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, h: Tensor) -> Tensor:
        q, k, v = self.qkv(h).unflatten(2, (3, self.heads, -1)).unbind(2)  # (B, L, heads, width)
        q, k = (F.layer_norm(part, part.shape[-1:]) for part in (q, k))
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        return self.proj(self.attend_normed(q, k, v).transpose(1, 2).flatten(2))


class TokenConv(nn.Module):
    """A 3 × 3 convolution over tokens (B, L, D) that form this `grid` of rows and columns."""

    def __init__(self, inputs: int, outputs: int, grid: tuple[int, int]) -> None:
        super().__init__()
        self.grid = grid
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1)

    def forward(self, h: Tensor) -> Tensor:
        grid = h.unflatten(1, self.grid).permute(0, 3, 1, 2)
        return self.conv(grid).permute(0, 2, 3, 1).flatten(1, 2)
