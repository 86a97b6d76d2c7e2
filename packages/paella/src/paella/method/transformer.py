"""The U-Net's attention, over the grid and to the caption. Activations are (B, H, W, C)."""

from torch import Tensor, nn
from torch.nn import functional

from paella.method.blocks import on_planes

KeyCache = dict[nn.Module, tuple[Tensor, Tensor]]
"""Each cross-attention's keys and values for one batch of captions. The first pass fills it."""


class Transformer(nn.Module):
    """As in Stable Diffusion 1."""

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

    def forward(self, x: Tensor, sequence: Tensor, cache: KeyCache | None = None) -> Tensor:
        h = on_planes(self.proj_in, on_planes(self.norm, x)).flatten(1, 2)
        for layer in self.transformer_blocks:
            h = layer(h, sequence, cache)
        return x + on_planes(self.proj_out, h.view(x.shape))


class _TransformerLayer(nn.Module):
    def __init__(self, width: int, context_width: int, heads: int) -> None:
        super().__init__()
        self.attn1 = _Attention(width, width, heads)
        self.ff = _FeedForward(width)
        self.attn2 = _Attention(width, context_width, heads)
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width) for _ in range(3))

    def forward(self, x: Tensor, sequence: Tensor, cache: KeyCache | None) -> Tensor:
        normed = self.norm1(x)
        x = x + self.attn1(normed, normed)
        x = x + self.attn2(self.norm2(x), sequence, cache)
        return x + self.ff(self.norm3(x))


class _Attention(nn.Module):
    def __init__(self, width: int, context_width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_q = nn.Linear(width, width, bias=False)
        self.to_k = nn.Linear(context_width, width, bias=False)
        self.to_v = nn.Linear(context_width, width, bias=False)
        self.to_out = nn.Sequential(nn.Linear(width, width))

    def forward(self, x: Tensor, context: Tensor, cache: KeyCache | None = None) -> Tensor:
        cache = {} if cache is None else cache
        if self not in cache:
            cache[self] = self.to_k(context), self.to_v(context)
        q, k, v = (
            rows.unflatten(-1, (self.heads, -1)).transpose(1, 2)  # (B, heads, L, C / heads)
            for rows in (self.to_q(x), *cache[self])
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
