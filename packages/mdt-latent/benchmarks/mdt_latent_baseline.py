"""What TREAD and MaskDiT compute in a step and in sampling, in the way that they compute it."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIGMA_DATA = 0.5
Network = Callable[..., Tensor]


def _named(**modules: nn.Module) -> nn.ModuleDict:
    return nn.ModuleDict(modules)


def _adaptive(condition: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.SiLU(), nn.Linear(condition, outputs))


def _modulated(h: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(h, h.shape[-1:], eps=1e-6) * (1 + scale[:, None]) + shift[:, None]


def _positions(side: int, width: int) -> nn.Parameter:
    rates = 10_000 ** (-torch.arange(width // 4).double() / (width // 4))
    places = torch.arange(side * side)[:, None]
    column, row = places % side * rates, places // side * rates
    table = torch.cat([column.sin(), column.cos(), row.sin(), row.cos()], dim=1)
    return nn.Parameter(table.float()[None], requires_grad=False)


def _rows(indices: Tensor, like: Tensor) -> Tensor:
    return indices[..., None].expand(-1, -1, like.shape[2])


class Block(nn.Module):
    """The originals take timm's attention, which is the fused one."""

    def __init__(self, width: int, heads: int, condition: int) -> None:
        super().__init__()
        self.heads = heads
        self.attn = _named(qkv=nn.Linear(width, 3 * width), proj=nn.Linear(width, width))
        self.mlp = _named(fc1=nn.Linear(width, 4 * width), fc2=nn.Linear(4 * width, width))
        self.adaLN_modulation = _adaptive(condition, 6 * width)

    def forward(self, h: Tensor, c: Tensor) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.adaLN_modulation(c).chunk(6, dim=1)
        qkv = self.attn["qkv"](_modulated(h, shift1, scale1)).unflatten(2, (3, self.heads, -1))
        mixed = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4).unbind())
        h = h + gate1[:, None] * self.attn["proj"](mixed.transpose(1, 2).reshape(h.shape))
        inner = F.gelu(self.mlp["fc1"](_modulated(h, shift2, scale2)), approximate="tanh")
        return h + gate2[:, None] * self.mlp["fc2"](inner)


class Head(nn.Module):
    def __init__(self, width: int, outputs: int, condition: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, outputs)
        self.adaLN_modulation = _adaptive(condition, 2 * width)

    def forward(self, h: Tensor, c: Tensor) -> Tensor:
        return self.linear(_modulated(h, *self.adaLN_modulation(c).chunk(2, dim=1)))


class DiT(nn.Module):
    """For 4 channels in patches of 2, and 1,000 classes."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        depth: int,
        num_heads: int,
        routes: Sequence[tuple[float, int, int]] = (),
        decoder_depth: int = 0,
        decoder_hidden_size: int = 512,
        decoder_num_heads: int = 16,
    ) -> None:
        super().__init__()
        self.routes, self.side, width = routes, input_size // 2, hidden_size
        last = decoder_hidden_size if decoder_depth else width
        self.pos_embed = _positions(self.side, width)
        self.x_embedder = _named(proj=nn.Conv2d(4, width, 2, stride=2))
        time = nn.Sequential(nn.Linear(256, width), nn.SiLU(), nn.Linear(width, width))
        self.t_embedder = _named(mlp=time)
        self.y_embedder = _named(embedding_table=nn.Embedding(1001, width))
        self.blocks = nn.ModuleList(Block(width, num_heads, width) for _ in range(depth))
        if decoder_depth:
            self.decoder_pos_embed = _positions(self.side, last)
            self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, last))
            self.decoder_layer = Head(width, last, width)
        self.decoder_blocks = nn.ModuleList(
            Block(last, decoder_num_heads, width) for _ in range(decoder_depth)
        )
        self.final_layer = Head(last, 16, width)

    def forward(self, x: Tensor, t: Tensor, labels: Tensor, scores: Tensor | None = None) -> Tensor:
        """With `scores` (B, L), the half of the tokens that has the lowest is kept."""
        assert labels.max() <= 1000  # the original's check, for which the host waits
        rates = torch.exp(-math.log(10_000) * torch.arange(128) / 128).to(t.device)
        angles = t[:, None].float() * rates
        c = self.t_embedder["mlp"](torch.cat([angles.cos(), angles.sin()], dim=1))
        c = c + self.y_embedder["embedding_table"](labels)
        h = self.x_embedder["proj"](x).flatten(2).mT + self.pos_embed

        if scores is not None and self.routes:
            h = self._routed(h, c, scores)
        else:
            if scores is not None:
                h, places = _split(h, scores)
            for block in self.blocks:
                h = block(h, c)
        if self.decoder_blocks:
            h = self.decoder_layer(h, c)
            if scores is not None:
                h = torch.cat([h, self.mask_token.expand_as(h)], dim=1)
                h = h.gather(1, _rows(places, h))
            h = h + self.decoder_pos_embed
            for block in self.decoder_blocks:
                h = block(h, c)
        grid = self.final_layer(h, c).reshape(len(x), self.side, self.side, 2, 2, 4)
        return grid.permute(0, 5, 1, 3, 2, 4).reshape(x.shape)

    def _routed(self, h: Tensor, c: Tensor, scores: Tensor) -> Tensor:
        ((_, start, end),) = self.routes
        for index, block in enumerate(self.blocks):
            if index == start:
                saved = h.clone()
                h.abs().sum(2)  # TREAD measures each token, and gives that no weight
                h, places = _split(h, scores)
            if index == end + 1:
                with torch.autocast(h.device.type, enabled=False):
                    h = block(h, c.float())
            else:
                h = block(h, c)
            if index == end:
                filled = torch.cat([h, torch.zeros_like(h)], dim=1).gather(1, _rows(places, h))
                h = torch.where((places < h.shape[1])[..., None], filled, saved)
        return h


def _split(h: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """The kept tokens, and each token's place in the order of the scores."""
    order = scores.argsort(dim=1)
    return h.gather(1, _rows(order[:, : h.shape[1] // 2], h)), order.argsort(dim=1)


def denoised(network: Network, x: Tensor, sigma: Tensor, *conditions: Any) -> Tensor:
    sigma = sigma.to(x.dtype).reshape(-1, 1, 1, 1)
    variance = sigma**2 + SIGMA_DATA**2
    output = network(x / variance.sqrt(), sigma.log().flatten() / 4, *conditions)
    return SIGMA_DATA**2 / variance * x + sigma * SIGMA_DATA / variance.sqrt() * output


def loss(
    network: Network,
    latents: Tensor,
    labels: Tensor,
    sigma: Tensor,
    noise: Tensor,
    scores: Tensor | None = None,
    masked: bool = False,
) -> Tensor:
    sigma = sigma.view(-1, 1, 1, 1)
    noisy = latents + sigma * noise
    estimate = denoised(network, noisy, sigma, labels, scores)
    errors = (sigma**2 + SIGMA_DATA**2) / (sigma * SIGMA_DATA) ** 2 * (estimate - latents) ** 2
    if scores is None or not masked:
        return errors.mean()
    hidden = (scores.argsort(dim=1).argsort(dim=1) >= scores.shape[1] // 2).float()
    by_patch = F.avg_pool2d(errors.mean(1), 2).flatten(1)
    denoising = (by_patch * (1 - hidden)).sum(1) / (1 - hidden).sum(1)
    target = F.pixel_unshuffle(noisy, 2).flatten(2)  # (B, 16, L)
    target = (target - target.mean(1, keepdim=True)) / (target.var(1, keepdim=True) + 1e-6).sqrt()
    misses = (F.pixel_unshuffle(estimate, 2).flatten(2) - target).square().mean(1)
    return (denoising + 0.1 * (misses * hidden).sum(1) / hidden.sum(1)).mean()


def draw(moments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A step's latents, noise levels and noise."""
    mean, log_variance = moments.chunk(2, dim=1)
    spread = (0.5 * log_variance.clamp(-30, 20)).exp()
    latents = 0.18215 * (mean + spread * torch.randn_like(mean))
    sigma = (1.2 * torch.randn(len(mean), device=mean.device) - 1.2).exp()
    return latents, sigma, torch.randn_like(latents)


def trainer(
    model: DiT, autocast: Callable[[], Any], compile_blocks: bool
) -> Callable[[Tensor, Tensor], float]:
    """A function that takes one step on moments and labels."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0)
    average = copy.deepcopy(model).requires_grad_(False)
    masked = bool(model.decoder_blocks)
    if compile_blocks:  # TREAD decorates these with torch.compile
        for module in (*model.blocks, model.final_layer):
            module.compile()

    def step(moments: Tensor, labels: Tensor) -> float:
        size, device = len(labels), labels.device
        with autocast():
            latents, sigma, noise = draw(moments)
            labels = torch.where(torch.rand(size, device=device) < 0.1, 1000, labels)
            scores = None
            if masked or model.routes:
                scores = torch.rand(size, model.side**2, device=device)
            value = loss(model, latents, labels, sigma, noise, scores, masked)
        optimizer.zero_grad()
        value.backward(retain_graph=True)
        optimizer.step()
        with torch.no_grad():
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                if weight.requires_grad:
                    mean.mul_(0.9999).add_(weight, alpha=0.0001)
        return value.item()

    return step


@torch.no_grad()
def sample(model: DiT, noise: Tensor, labels: Tensor, steps: int, cfg_scale: float) -> Tensor:
    """Heun's method without churn. Guidance takes two passes."""

    def guided(x: Tensor, t: Tensor) -> Tensor:
        asked, free = model(x, t, labels), model(x, t, torch.full_like(labels, 1000))
        return free + cfg_scale * (asked - free)

    def slope(x: Tensor, sigma: Tensor) -> Tensor:
        return (x - denoised(guided, x.float(), sigma).double()) / sigma

    ramp = torch.arange(steps, dtype=torch.float64, device=noise.device) / (steps - 1)
    sigmas = F.pad((80 ** (1 / 7) + ramp * (0.002 ** (1 / 7) - 80 ** (1 / 7))) ** 7, (0, 1))
    x = noise.double() * sigmas[0]
    for index in range(steps):
        stride, first = sigmas[index + 1] - sigmas[index], slope(x, sigmas[index])
        moved = x + stride * first
        if index < steps - 1:
            moved = x + stride * (first + slope(moved, sigmas[index + 1])) / 2
        x = moved
    return x.float()
