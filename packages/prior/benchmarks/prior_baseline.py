"""The model, training step and sampler as Arroz-Con-Cosas runs them, to measure ours against."""

import math
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gencore.processes import World


class Prior(nn.Module):
    def __init__(self, image_dim: int, hidden_dim: int, time_dim: int, num_blocks: int) -> None:
        super().__init__()
        self.time_dim = time_dim
        self.blocks = nn.ModuleList([nn.Linear(image_dim, hidden_dim)])
        for _ in range(num_blocks):
            expand = nn.Linear(hidden_dim + image_dim + time_dim, 4 * hidden_dim, bias=False)
            expand.weight.data *= num_blocks**-0.5
            contract = nn.Linear(4 * hidden_dim, hidden_dim, bias=False)
            wide, narrow = nn.LayerNorm(4 * hidden_dim), nn.LayerNorm(hidden_dim)
            self.blocks.append(nn.Sequential(expand, wide, nn.GELU(), contract, narrow))
        self.blocks.append(nn.Linear(hidden_dim, image_dim))

    def forward(self, x: Tensor, t: Tensor, text: Tensor) -> Tensor:
        half = self.time_dim // 2
        rates = (torch.arange(half, device=t.device) * -(math.log(10_000) / (half - 1))).exp()
        angles = (10_000 * t)[:, None] * rates
        time = torch.cat([angles.sin(), angles.cos()], dim=1)
        x = self.blocks[0](x)
        for block in self.blocks[1:-1]:
            x = x + block(torch.cat([x, text, time], dim=1))
        return self.blocks[-1](x)


def signal(t: Tensor) -> Tensor:
    curve = torch.cos((t + 0.008) / 1.008 * (math.pi / 2)) ** 2
    return (curve / math.cos(0.008 / 1.008 * math.pi / 2) ** 2).clamp(0.0001, 0.9999)[:, None]


def noise_loss(model: Prior, image: Tensor, text: Tensor, t: Tensor, noise: Tensor) -> Tensor:
    share = signal(t)
    noised = share.sqrt() * image + (1 - share).sqrt() * noise
    return nn.functional.mse_loss(model(noised, t, text), noise)


def trainer(model: Prior, average: Prior, world: World) -> Callable[[Tensor, Tensor], object]:
    """The step from a batch of embeddings, once the warm-up is over and the average has begun."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

    def step(image: Tensor, text: Tensor) -> object:
        t = 1 - torch.rand(len(image), device=image.device)
        with world.autocast():
            loss = noise_loss(model, image, text, t, torch.randn_like(image))
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        optimizer.zero_grad()
        for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
            mean.data = 0.999 * mean.data + 0.001 * weight.data
        logged = loss.item(), norm.item(), norm.item()  # for the progress bar, and for wandb
        torch.cuda.empty_cache()
        return logged

    return step


@torch.no_grad()
def encode(clip: Any, images: Tensor, token_ids: Tensor, world: World) -> tuple[Tensor, Tensor]:
    with world.autocast():
        image = clip.encode_image(images).float()
        if random.random() < 0.1:
            return image, torch.zeros_like(image)
        return image, clip.encode_text(token_ids).float()


@torch.no_grad()
def sample(model: Prior, text: Tensor, x: Tensor, steps: int, guidance: float) -> Tensor:
    """DDPM steps from the noise `x`: two passes each, and every x is kept."""
    times = torch.linspace(1, 0, steps + 2)[1:, None].expand(-1, len(x)).to(x.device)
    history = []
    for i in range(steps):
        with_text, without = model(x, times[i], text), model(x, times[i], torch.zeros_like(text))
        noise = torch.lerp(without, with_text, guidance)
        now, then = signal(times[i]), signal(times[i + 1])
        alpha = now / then
        mean = (x - (1 - alpha) * noise / (1 - now).sqrt()) / alpha.sqrt()
        deviation = ((1 - alpha) * (1 - then) / (1 - now)).sqrt()
        x = mean + deviation * torch.randn_like(x) * (times[i + 1] != 0)[:, None]
        history.append(x)
    return history[-1]
