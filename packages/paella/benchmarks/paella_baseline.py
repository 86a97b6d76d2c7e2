"""The U-Net, training step and sampler as the Paella fork runs them, to measure ours against."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gencore.processes import World


class ModulatedNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.randn(1, 1, 1))
        self.beta = nn.Parameter(torch.randn(1, 1, 1))
        self.ln = nn.LayerNorm(width, eps=1e-6)

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        return self.gamma * w * self.ln(x) + self.beta * w


class Block(nn.Module):
    def __init__(self, width: int, condition_width: int, skip_width: int, scale: float) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((width,), 1e-6))
        convolution = nn.Conv2d(width, width, 3, groups=width)
        self.depthwise = nn.Sequential(nn.ReflectionPad2d(1), convolution)
        self.ln = ModulatedNorm(width)
        expand, contract = nn.Linear(width + skip_width, 4 * width), nn.Linear(4 * width, width)
        contract.weight.data *= scale
        self.channelwise = nn.Sequential(expand, nn.Mish(), contract)
        self.cond_mapper = nn.Linear(condition_width, width)

    def forward(self, x: Tensor, condition: Tensor, skip: Tensor | None) -> Tensor:
        everywhere = condition[:, None, None].expand(-1, *x.shape[2:], -1)
        h = self.ln(self.depthwise(x).permute(0, 2, 3, 1), self.cond_mapper(everywhere))
        if skip is not None:
            h = torch.cat([h, skip.permute(0, 2, 3, 1)], dim=-1)
        return x + (self.gamma * self.channelwise(h)).permute(0, 3, 1, 2)


class Attention(nn.Module):
    def __init__(self, width: int, context_width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_q = nn.Linear(width, width, bias=False)
        self.to_k = nn.Linear(context_width, width, bias=False)
        self.to_v = nn.Linear(context_width, width, bias=False)
        self.to_out = nn.Sequential(nn.Linear(width, width))

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        q, k, v = (
            rows.unflatten(2, (self.heads, -1)).transpose(1, 2).flatten(0, 1)
            for rows in (self.to_q(x), self.to_k(context), self.to_v(context))
        )
        if x.is_cuda:
            torch.cuda.mem_get_info()  # the original asks whether the scores will fit
        mixed = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v
        return self.to_out(mixed.unflatten(0, (-1, self.heads)).transpose(1, 2).flatten(2))


class GatedGELU(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj = nn.Linear(width, 8 * width)

    def forward(self, x: Tensor) -> Tensor:
        values, gates = self.proj(x).chunk(2, dim=-1)
        return values * functional.gelu(gates)


class TransformerLayer(nn.Module):
    def __init__(self, width: int, context_width: int, heads: int) -> None:
        super().__init__()
        self.attn1 = Attention(width, width, heads)
        net = nn.Sequential(GatedGELU(width), nn.Dropout(0), nn.Linear(4 * width, width))
        self.ff = nn.ModuleDict({"net": net})
        self.attn2 = Attention(width, context_width, heads)
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width) for _ in range(3))

    def forward(self, x: Tensor, sequence: Tensor) -> Tensor:
        normed = self.norm1(x)
        x = x + self.attn1(normed, normed)
        x = x + self.attn2(self.norm2(x), sequence)
        return x + self.ff["net"](self.norm3(x))


class Transformer(nn.Module):
    def __init__(self, width: int, context_width: int, heads: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(32, width, eps=1e-6)
        self.proj_in = nn.Conv2d(width, width, 1)
        self.transformer_blocks = nn.ModuleList([TransformerLayer(width, context_width, heads)])
        self.proj_out = nn.Conv2d(width, width, 1)
        for parameter in self.proj_out.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, sequence: Tensor) -> Tensor:
        rows = self.proj_in(self.norm(x)).flatten(2).mT
        rows = self.transformer_blocks[0](rows, sequence)
        return x + self.proj_out(rows.mT.unflatten(2, x.shape[2:]))


class UNet(nn.Module):
    def __init__(
        self,
        num_labels: int,
        c_hidden: int,
        c_clip: int,
        c_r: int,
        down_levels: Sequence[int],
        up_levels: Sequence[int],
        num_heads: int,
        context_dim: int,
    ) -> None:
        super().__init__()
        self.num_labels, self.c_r = num_labels, c_r
        widths = [c_hidden // 2**i for i in reversed(range(len(down_levels)))]
        self.embedding = nn.Embedding(num_labels, widths[0])
        down, up = [nn.ModuleList() for _ in widths], [nn.ModuleList() for _ in widths[1:]]
        self.down_blocks: Any = nn.ModuleList(down)
        self.up_blocks: Any = nn.ModuleList(up)
        for level, layers in enumerate(down):
            if level:
                layers.append(nn.Conv2d(widths[level - 1], widths[level], 4, 2, 1))
            for _ in range(down_levels[level]):
                layers.append(Block(widths[level], c_clip + c_r, 0, sum(down_levels) ** -0.5))
                if level == 1:
                    layers.append(Transformer(widths[level], context_dim, num_heads))
        for stage, layers in enumerate(up):
            width = widths[-1 - stage]
            for index in range(up_levels[stage]):
                skip_width = width if stage > 0 and index == 0 else 0
                layers.append(Block(width, c_clip + c_r, skip_width, sum(widths) ** -0.5))
            layers.append(nn.ConvTranspose2d(width, widths[-2 - stage], 4, 2, 1))
        self.clf = nn.Conv2d(widths[0], num_labels, 1)

    def forward(self, tokens: Tensor, pooled: Tensor, r: Tensor, sequence: Tensor) -> Tensor:
        half = self.c_r // 2
        rates = (torch.arange(half, device=r.device) * -(math.log(10_000) / (half - 1))).exp()
        angles = (noise_share(r) * 10_000)[:, None] * rates
        condition = torch.cat([pooled, angles.sin(), angles.cos()], dim=1)
        x, skips = self.embedding(tokens).permute(0, 3, 1, 2), []
        for layers in self.down_blocks:
            for layer in layers:
                if isinstance(layer, Block):
                    x = layer(x, condition, None)
                else:
                    x = layer(x, sequence) if isinstance(layer, Transformer) else layer(x)
            skips.append(x)
        for stage, (*blocks, grow) in enumerate(self.up_blocks):
            for index, block in enumerate(blocks):
                x = block(x, condition, skips[-1 - stage] if stage > 0 and index == 0 else None)
            x = grow(x)
        return self.clf(x)


def noise_share(r: Tensor) -> Tensor:
    return (r * math.pi / 2).cos()


def noised(tokens: Tensor, r: Tensor, noise: Tensor) -> Tensor:
    mask = (torch.rand(tokens.shape, device=r.device) < noise_share(r)[:, None, None]).long()
    return tokens * (1 - mask) + noise * mask


def loss_and_logits(
    model: UNet, tokens: Tensor, pooled: Tensor, sequence: Tensor
) -> tuple[Tensor, Tensor]:
    r = torch.rand(len(tokens), device=tokens.device)
    noise = torch.randint_like(tokens, model.num_labels)
    logits = model(noised(tokens, r, noise), pooled, r, sequence)
    return functional.cross_entropy(logits, tokens, label_smoothing=0.1), logits


def trainer(model: UNet, world: World) -> Callable[[Tensor, Tensor, Tensor], object]:
    """The step from a batch of tokens and text features, once the warm-up is over."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

    def step(tokens: Tensor, pooled: Tensor, sequence: Tensor) -> object:
        with world.autocast():
            loss, logits = loss_and_logits(model, tokens, pooled, sequence)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 5).item()
        optimizer.step()
        optimizer.zero_grad()
        accuracy = (logits.argmax(1) == tokens).float().mean()
        # Each is read for the running sums, and again for the log.
        return norm, loss.item(), accuracy.item(), loss.item(), accuracy.item()

    return step


@torch.no_grad()
def encode_images(vqgan: Any, images: Tensor) -> Tensor:
    """The quantizer also forms the codes and its KL term, which the script then drops."""
    logits = vqgan.token_logits(images)
    one_hot = functional.gumbel_softmax(logits, dim=1, hard=True)
    _codes = torch.einsum("bkhw,kd->bdhw", one_hot, vqgan.quantize["embed"].weight)
    p = logits.softmax(1)
    _divergence = (p * (p * logits.shape[1] + 1e-10).log()).sum(1).mean()
    return one_hot.argmax(1)


@torch.no_grad()
def encode_text(clip: Any, t5: Any, clip_ids: Tensor, t5_ids: Tensor) -> tuple[Tensor, Tensor]:
    """CLIP runs once for each form. A tenth of the batches get zeros, and run no encoder."""
    if random.random() < 0.1:
        width = clip.token_embedding.embedding_dim + t5.config.d_model
        zeros = torch.zeros(*clip_ids.shape, width, device=clip_ids.device)
        return zeros[:, 0], zeros
    embedding = clip.encode_text(clip_ids).float()
    rows = clip.token_embedding(clip_ids) + clip.positional_embedding
    clip_rows = clip.ln_final(clip.transformer(rows, attn_mask=clip.attn_mask)).float()
    t5_rows = t5(input_ids=t5_ids).last_hidden_state
    return torch.cat([embedding, t5_rows.mean(1)], dim=1), torch.cat([clip_rows, t5_rows], dim=2)


@torch.no_grad()
def sample(
    model: UNet, pooled: Tensor, sequence: Tensor, size: Sequence[int], steps: int, guidance: float
) -> Tensor:
    """The fork's guidance in four passes, the typical filter at 0.2, and a temperature of 1."""
    x = start = torch.randint(model.num_labels, (len(pooled), *size), device=pooled.device)
    times = torch.linspace(0, 1, steps + 1)[:, None].expand(-1, len(x)).to(x.device)
    no_pooled, no_sequence = torch.zeros_like(pooled), torch.zeros_like(sequence)
    for i in range(steps):
        logits = model(x, pooled, times[i], sequence)
        neither = model(x, no_pooled, times[i], no_sequence)
        only_pooled = model(x, pooled, times[i], no_sequence)
        only_sequence = model(x, no_pooled, times[i], sequence)
        logits = neither + guidance * (3 * logits - neither - only_pooled - only_sequence)
        rows = typical(logits.permute(0, 2, 3, 1).flatten(0, 2).float(), 0.2)
        gumbel = -torch.log(-torch.log(torch.rand_like(rows) + 1e-20) + 1e-20)
        x = (rows / 1.0 + gumbel).argmax(-1).view_as(x)
        if i < steps - 1:
            x = noised(x, times[i + 1], start)
    return x


def typical(rows: Tensor, mass: float) -> Tensor:
    log_p = rows.log_softmax(-1)
    entropy = -(log_p * log_p.exp()).nansum(-1, keepdim=True)
    distances, order = (-log_p - entropy).abs().sort()
    last = (rows.gather(-1, order).softmax(-1).cumsum(-1) < mass).sum(-1, keepdim=True)
    too_far = distances > distances.gather(-1, last)
    return rows.masked_fill(too_far.scatter(-1, order, too_far), -torch.inf)
