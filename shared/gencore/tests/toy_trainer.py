"""The smallest trainer that uses every part of a run."""

import json
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

import torch
from safetensors.torch import load_file
from torch import nn

from gencore.processes import open_world
from gencore.runs import Job, Run, dry_run, plan_budget
from gencore.settings import Fraction, Positive, PositiveCount, RunConfig, renamed
from gencore.training import EMA, Updater, distribute, fast_optimizer


@dataclass(frozen=True)
class Shape:
    width: PositiveCount = 5


@dataclass(frozen=True, kw_only=True)
class ToyConfig(RunConfig):
    """Train a toy."""

    model: Shape = field(default_factory=Shape)
    lr: Positive = 0.01
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)

    PACKAGE: ClassVar = "toy"
    PRESETS: ClassVar = {
        "demo": {"max_steps": 6, "global_batch_size": 8, "save_every": 2, "log_every": 1},
        "small": {"lr": 0.02},
        "original": {"lr": 0.03, "seed": 3, "model": {"width": 7}},
    }
    FIXED: ClassVar = (*RunConfig.FIXED, "model")
    SIZES: ClassVar = ("model",)

    def learning_rate(self, step):
        """Only a run with a time budget has a schedule."""
        return self.lr * (1.05 - step / self.length_at(step) if self.revisions else 1)

    @classmethod
    def translate(cls, values):
        names = {"updates": "max_steps", "bs": "per_device_batch_size"}
        return super().translate(renamed(values, names, unused=("unused",)))


def toy_model(width=5):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 1))


def toy_batch(step, size=8):
    return torch.randn(size, 3, generator=torch.Generator().manual_seed(step))


def toy_loss(net, x):
    return (net(x).float() - x.sum(1, keepdim=True).sin()).square().mean()


def toy_config(folder, **settings):
    return ToyConfig.create(**{"run_dir": str(folder), "device": "cpu", **settings})


def train(folder, during=None, preview=None, **settings):
    """Returns the averaged weights. `during(run, step)` is called before each step ends."""
    config = toy_config(folder, **settings)
    with open_world(config) as world:
        return train_in(world, config, during, preview)


class Setup:
    def __init__(self, run, during, preview):
        config, world = run.config, run.world
        self.run, self.during, model = run, during, toy_model(config.model.width).to(world.device)
        self.ema = EMA(model, 0.5, start=2)
        self.post_hoc = run.post_hoc_ema(model)
        self.net = distribute(model, world, config, blocks=[model[0]])
        optimizer = fast_optimizer(torch.optim.AdamW, model.parameters(), world, lr=config.lr)
        self.updater = Updater(self.net, optimizer, world, max_grad_norm=0.5)
        self.jobs = [Job(config.sample_every, preview, config.first_sample)] if preview else []
        parts = {"model": model, "updater": self.updater, "ema": self.ema}
        run.resume(parts, description={"width": config.model.width}, export={"ema": ""})


def take_step(setup, step):
    run, world, updater = setup.run, setup.run.world, setup.updater
    share = toy_batch(step).chunk(world.size)[world.rank].to(world.device)
    for x in updater.accumulate(share.chunk(2)):
        with world.autocast():
            loss = toy_loss(setup.net, x)
        updater.backward(loss)
        run.log.record(loss=loss)
    if updater.step(lr=run.config.learning_rate(step)):
        setup.ema.update()
        setup.post_hoc.update()
    if setup.during:
        setup.during(run, step)


def train_in(world, config, during=None, preview=None):
    with Run(config, world) as run:
        set_up = partial(Setup, during=during, preview=preview)
        plan_budget(run, set_up, take_step)
        setup = set_up(run)
        if config.dry_run:
            dry_run(run, partial(take_step, setup))
            return None
        run.catch_up(setup.jobs)  # if a stop cut them short
        for step in run.steps():
            take_step(setup, step)
            run.end_step(step, setup.jobs)  # previews and scores, the log and the checkpoint
        return load_file(run.finish() / "model.safetensors")


class Crash(Exception):
    pass


def crash_at(last):
    def during(run, step):
        if step == last:
            raise Crash

    return during


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def read_metrics(folder):
    return list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
