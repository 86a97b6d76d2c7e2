"""Your own network and loss on gencore: a small flow-matching model.

    python examples/own_model.py --max-steps 1000 [--data photos] [--nproc 2]

It runs on many processes, resumes exactly, keeps an EMA, and writes runs/own-model/report.html.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gencore.command import command
from gencore.data import ImageTransform, open_source
from gencore.demo import Scenes
from gencore.pictures import grid
from gencore.processes import on_every_rank, open_world
from gencore.runs import Run, within_budget
from gencore.settings import RunConfig, parse_training
from gencore.training import EMA, Updater, distribute


@dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    """Train a flow-matching model. Each field below becomes a flag."""

    run_dir: str = "runs/own-model"
    image_size: int = 16
    width: int = 48
    lr: float = 2e-3
    ema_decay: float = 0.99

    PACKAGE: ClassVar[str] = "own-model"
    PRESETS: ClassVar[dict[str, Any]] = {"demo": {"global_batch_size": 32}, "small": {}}
    FIXED: ClassVar[tuple[str, ...]] = (*RunConfig.FIXED, "image_size", "width")


class Network(nn.Module):
    """Predicts the velocity from a noisy image z (B, 3, S, S) and its time t (B, 1, 1, 1)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last = nn.Conv2d(4, width, 3, padding=1), nn.Conv2d(width, 3, 1)
        self.blocks = nn.ModuleList(
            nn.Conv2d(width, width, 3, padding=n, dilation=n) for n in (1, 2, 4, 2, 1)
        )

    def forward(self, z: Tensor, t: Tensor) -> Tensor:
        h = self.first(torch.cat([z, t.expand_as(z[:, :1])], dim=1))
        for block in self.blocks:
            h = h + block(F.silu(h))
        return self.last(h)


def flow_loss(net: nn.Module, images: Tensor) -> Tensor:
    noise, t = torch.randn_like(images), torch.rand_like(images[:, :1, :1, :1])
    return F.mse_loss(net((1 - t) * images + t * noise, t), noise - images)


@torch.no_grad()
def sample(model: nn.Module, z: Tensor, steps: int = 20) -> Tensor:
    for t in torch.linspace(1, 1 / steps, steps, device=z.device):
        z = z - model(z, t.expand(len(z), 1, 1, 1)) / steps
    return (z + 1) / 2


@on_every_rank  # --nproc
@within_budget  # --time-budget
def train(config: Config) -> Path:
    with open_world(config) as world, Run(config, world) as run:
        config, size = run.config, run.config.image_size
        source = open_source(config.data, config.source) if config.data else Scenes(size)
        config = config.with_length(source.sample_count())  # --epochs
        batches = run.batches(source, ImageTransform(size))
        world.seed(config.seed)
        model = Network(config.width).to(world.device)
        ema = EMA(model, config.ema_decay, warmup=True)
        net = distribute(model, world, config, blocks=model.blocks)
        optimizer = torch.optim.AdamW(model.parameters(), lr=config.lr)
        updater = Updater(net, optimizer, world, max_grad_norm=1.0)

        parts: dict[str, Any] = {"model": model, "updater": updater, "ema": ema, "data": batches}
        run.resume(parts, description={"width": config.width}, export={"ema": ""}, config=config)
        for step in run.steps():
            world.seed(config.seed, step, world.rank)  # so a resumed run draws the same noise
            for batch in updater.accumulate(next(batches)):
                with world.autocast():
                    loss = flow_loss(net, batch["image"] / 127.5 - 1)
                updater.backward(loss)
                run.log.record(loss=loss)
            if updater.step(lr=config.lr):
                ema.update()
            if run.is_due(step, config.sample_every):
                noise = torch.randn(16, 3, size, size, device=world.device)
                run.log.picture(step, grid(sample(ema.module(), noise)))
            run.end_step(step)  # logs and saves when due, and stops after a signal
        return run.finish()


@command
def main() -> None:
    train(parse_training(Config))


if __name__ == "__main__":
    main()
