"""Your own network and loss on gencore: a small flow-matching model.

    python examples/own_model.py --max-steps 1000 [--data photos] [--nproc 2]

It runs on many processes, resumes exactly, keeps an EMA, and writes runs/own-model/report.html.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gencore.command import command
from gencore.data import ImageTransform, open_source, with_dataset
from gencore.demo import Scenes
from gencore.pictures import grid
from gencore.processes import on_every_rank, open_world
from gencore.runs import Job, Run, dry_run, plan_budget
from gencore.settings import Side, TrainingConfig, Width, parse_training
from gencore.training import EMA, Updater, distribute, make_optimizer


@dataclass(frozen=True, kw_only=True)
class Config(TrainingConfig):
    """Train a flow-matching model. Each field becomes a flag, beside the inherited ones."""

    run_dir: str = "runs/own-model"
    image_size: Side = 16
    """Images are scaled and cropped to this side."""
    width: Width = 48
    """Channels of the network."""
    lr: float = 2e-3

    PACKAGE: ClassVar[str] = "own-model"
    PRESETS: ClassVar[dict[str, Any]] = {"demo": {"global_batch_size": 32}, "small": {}}
    FIXED: ClassVar[tuple[str, ...]] = (*TrainingConfig.FIXED, "image_size", "width")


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


class Setup:
    """Builds all that has state, and restores it from the run's checkpoint if there is one."""

    def __init__(self, run: Run[Config]) -> None:
        config, world, size = run.config, run.world, run.config.image_size
        source = open_source(config.data, config.source) if config.data else Scenes(size)
        run.config = config = config.with_length(source.sample_count())  # --epochs
        self.run, self.batches = run, run.batches(source, ImageTransform(size))
        world.seed(config.seed)
        model = Network(config.width).to(world.device)
        self.ema = EMA(model, config.ema_decay, warmup=config.ema_warmup)
        self.post_hoc = run.post_hoc_ema(model)
        self.net = distribute(model, world, config, blocks=model.blocks)
        optimizer = make_optimizer(model, config, world)
        self.updater = Updater.configured(self.net, optimizer, world, config)
        run.resume(
            {"model": model, "updater": self.updater, "ema": self.ema, "data": self.batches},
            description={"width": config.width, "image_size": size},
            export={"ema": ""},
        )
        self.jobs = [Job(config.sample_every, self.preview, config.first_sample)]

    def preview(self, step: int) -> None:
        size = self.run.config.image_size
        noise = torch.randn(16, 3, size, size, device=self.run.world.device)
        self.run.log.picture(step, grid(sample(self.ema.module(), noise)))


def take_step(setup: Setup, step: int) -> None:
    run, updater = setup.run, setup.updater
    run.world.seed(run.config.seed, step, run.world.rank)  # so a resumed run draws the same noise
    for batch in updater.accumulate(next(setup.batches)):
        with run.world.autocast():
            loss = flow_loss(setup.net, batch["image"] / 127.5 - 1)  # pixels run from 0 to 255
        updater.backward(loss)
        run.log.record(loss=loss)
    lr = run.config.learning_rate(step)
    if updater.step(lr=lr):
        setup.ema.update()
        setup.post_hoc.update()
    run.log.record(lr=lr)


@on_every_rank  # --nproc
def train(config: Config, data: Any = None) -> Path:
    config = with_dataset(config, data)  # a torch Dataset in place of --data
    with open_world(config) as world, Run(config, world) as run:
        plan_budget(run, Setup, take_step)  # --time-budget
        setup = Setup(run)
        if config.dry_run:
            return dry_run(run, partial(take_step, setup))
        run.catch_up(setup.jobs)  # if a stop cut them short
        for step in run.steps():
            take_step(setup, step)
            run.end_step(step, setup.jobs)  # previews and scores, the log and the checkpoint
        return run.finish()


@command
def main() -> None:
    train(parse_training(Config))


if __name__ == "__main__":
    main()
