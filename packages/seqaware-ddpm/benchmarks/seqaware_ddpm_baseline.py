"""What SA-DPM computes in a step and in sampling, in the way that it computes it."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _swish(x: Tensor) -> Tensor:
    return x * x.sigmoid()


def _conv(before: int, after: int) -> nn.Module:
    return nn.Conv2d(before, after, 3, padding=1)


class Residual(nn.Module):
    def __init__(self, before: int, after: int, time: int, groups: int, dropout: float) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(groups, before, 1e-6), _conv(before, after)
        self.temb_proj = nn.Linear(time, after)
        self.norm2, self.conv2 = nn.GroupNorm(groups, after, 1e-6), _conv(after, after)
        self.dropout = nn.Dropout(dropout)
        self.nin_shortcut = nn.Identity() if before == after else nn.Conv2d(before, after, 1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        h = self.conv1(_swish(self.norm1(x))) + self.temb_proj(_swish(time))[:, :, None, None]
        h = self.conv2(self.dropout(_swish(self.norm2(h))))
        return self.nin_shortcut(x) + h


class Attention(nn.Module):
    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(groups, width, 1e-6)
        self.q, self.k, self.v, self.proj_out = (nn.Conv2d(width, width, 1) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(x)
        q, k, v = (conv(h).flatten(2) for conv in (self.q, self.k, self.v))
        weights = (torch.bmm(q.mT, k) * x.shape[1] ** -0.5).softmax(2)
        return x + self.proj_out(torch.bmm(v, weights.mT).reshape(x.shape))


class UNet(nn.Module):
    def __init__(
        self,
        image_size: int,
        ch: int,
        ch_mult: Sequence[int],
        num_res_blocks: int,
        attn_resolutions: Sequence[int],
        dropout: float,
        num_groups: int,
    ) -> None:
        super().__init__()
        self.ch, last = ch, len(ch_mult) - 1

        def residual(before: int, after: int) -> nn.Module:
            return Residual(before, after, 4 * ch, num_groups, dropout)

        def level(index: int, inputs: list[int]) -> Any:
            width, attends = ch * ch_mult[index], image_size >> index in attn_resolutions
            blocks = nn.ModuleList(residual(before, width) for before in inputs)
            attentions = nn.ModuleList(Attention(width, num_groups) for _ in inputs if attends)
            return nn.ModuleDict({"block": blocks, "attn": attentions})

        dense = nn.ModuleList([nn.Linear(ch, 4 * ch), nn.Linear(4 * ch, 4 * ch)])
        self.temb: Any = nn.ModuleDict({"dense": dense})
        self.conv_in = _conv(3, ch)
        down: list[Any] = []
        skips = [ch]
        for index, factor in enumerate(ch_mult):
            width = ch * factor
            down.append(level(index, [skips[-1]] + [width] * (num_res_blocks - 1)))
            skips += [width] * (num_res_blocks + (index < last))
            if index < last:
                halving = nn.Conv2d(width, width, 3, stride=2)
                down[index]["downsample"] = nn.ModuleDict({"conv": halving})
        self.down: Any = nn.ModuleList(down)
        self.mid = nn.ModuleDict({"block_1": residual(width, width)})
        self.mid["attn_1"] = Attention(width, num_groups)
        self.mid["block_2"] = residual(width, width)
        up: list[Any] = []
        for index in range(last, -1, -1):
            below, width = width, ch * ch_mult[index]
            inputs = [own + skips.pop() for own in [below] + [width] * num_res_blocks]
            up.insert(0, level(index, inputs))
            if index:
                up[0]["upsample"] = nn.ModuleDict({"conv": _conv(width, width)})
        self.up: Any = nn.ModuleList(up)
        self.norm_out, self.conv_out = nn.GroupNorm(num_groups, width, 1e-6), _conv(width, 3)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        half = self.ch // 2
        rates = torch.exp(torch.arange(half) * (-math.log(10_000) / (half - 1))).to(t.device)
        angles = t.float()[:, None] * rates
        first, second = self.temb.dense
        time = second(_swish(first(torch.cat([angles.sin(), angles.cos()], dim=1))))

        def through(level: Any, index: int, h: Tensor) -> Tensor:
            h = level.block[index](h, time)
            return level.attn[index](h) if level.attn else h

        skips = [self.conv_in(x)]
        for level in self.down:
            for index in range(len(level.block)):
                skips.append(through(level, index, skips[-1]))
            if "downsample" in level:
                skips.append(level.downsample.conv(F.pad(skips[-1], (0, 1, 0, 1))))
        h = self.mid["block_2"](self.mid["attn_1"](self.mid["block_1"](skips[-1], time)), time)
        for level in reversed(self.up):
            for index in range(len(level.block)):
                h = through(level, index, torch.cat([h, skips.pop()], dim=1))
            if "upsample" in level:
                h = level.upsample.conv(F.interpolate(h, scale_factor=2.0, mode="nearest"))
        return self.conv_out(_swish(self.norm_out(h)))


def _signal(betas: Tensor, t: Tensor) -> Tensor:
    """ᾱ, with 1 at time −1. The original multiplies it out at each use."""
    return (1 - F.pad(betas, (1, 0))).cumprod(0)[t + 1].view(-1, 1, 1, 1)


def loss(model: nn.Module, x0: Tensor, t: Tensor, noise: Tensor, betas: Tensor) -> Tensor:
    """One pass for each row of `noise`, and λ = 1; a single row is a plain DDPM."""
    errors = []
    for k, added in enumerate(noise):
        signal = _signal(betas, (t - k).clamp(min=-1))
        noisy = signal.sqrt() * x0 + (1 - signal).sqrt() * added
        error = added - model(noisy, (t - k).clamp(min=0).float())
        errors.append(error * (t >= k).view(-1, 1, 1, 1))
    mse = errors[0].square().sum((1, 2, 3)).mean()
    if len(errors) == 1:
        return mse
    return mse + torch.stack(errors).sum(0).square().sum((1, 2, 3)).mean() / len(errors) ** 2


def trainer(
    model: UNet, betas: Tensor, passes: int, autocast: Callable[[], Any]
) -> Callable[[Tensor], float]:
    """A function that takes one step on images in [0, 1]."""
    optimizer = torch.optim.Adam(model.parameters(), 2e-4)
    by_shape = defaultdict(list)
    for weight in model.parameters():
        by_shape[weight.shape].append(weight.data)
    averages = {shape: [w.clone() for w in weights] for shape, weights in by_shape.items()}

    def step(images: Tensor) -> float:
        model.zero_grad()
        x0, size = 2 * images - 1, len(images)
        noise = torch.randn(passes, *x0.shape, device=x0.device)
        draws = torch.randint(len(betas), (size // 2 + 1,)).to(x0.device)
        t = torch.cat([draws, len(betas) - 1 - draws])[:size]
        with autocast():
            value = loss(model, x0, t, noise, betas)
        logged = value.item()
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        for shape, weights in by_shape.items():  # stacked anew at each step
            stacked = torch.stack(averages[shape]).mul_(0.9999)
            averages[shape] = list(stacked.add_(torch.stack(weights), alpha=0.0001))
        return logged

    return step


@torch.no_grad()
def sample(model: nn.Module, noise: Tensor, betas: Tensor, steps: int) -> Tensor:
    """DDIM with eta 0. Each x and each estimate of the image is kept, on the host."""
    times = list(range(0, len(betas), len(betas) // steps))
    xs, estimates = [noise], []
    for time, lower in reversed(list(zip(times, [-1, *times], strict=False))):
        t, t_lower = (torch.full((len(noise),), n).to(noise.device) for n in (time, lower))
        a, p = _signal(betas, t), _signal(betas, t_lower)
        x = xs[-1].to(noise.device)
        error = model(x, t.float())
        clean = (x - (1 - a).sqrt() * error) / a.sqrt()
        estimates.append(clean.cpu())
        xs.append((p.sqrt() * clean + 0 * torch.randn_like(x) + (1 - p).sqrt() * error).cpu())
    return xs[-1]
