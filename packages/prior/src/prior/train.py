"""Train the prior, as `scripts/train_prior_v1.py` of Arroz-Con-Cosas does."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from gencore.command import command
from gencore.data import with_dataset
from gencore.processes import on_every_rank, open_world
from gencore.runs import Run, dry_run, plan_budget
from gencore.settings import parse_training
from prior.build import Setup, open_inputs
from prior.config import Config
from prior.method.objective import learning_rate, prior_loss


@on_every_rank
def train(config: Config, data: Any = None) -> Path:
    """Train on `config.data` or the dataset `data`, or resume. Returns `config.run_dir`."""
    config = with_dataset(config, data)
    with open_world(config) as world, Run(config, world) as run:
        inputs = open_inputs(run)
        plan_budget(run, partial(Setup, inputs=inputs), take_step)  # with --time-budget
        setup = Setup(run, inputs)
        del inputs  # which may hold the weights of --init-from
        if config.dry_run:
            return dry_run(run, partial(take_step, setup))
        run.catch_up(setup.jobs)  # if a stop cut them short
        for step in run.steps():
            take_step(setup, step)
            run.end_step(step, setup.jobs)  # previews and scores, the log and the checkpoint
        return run.finish()


def take_step(setup: Setup, step: int) -> None:
    run, pairs, updater = setup.run, setup.pairs, setup.updater
    config, world = run.config, run.world
    world.seed(config.seed, step, world.rank)  # so a resumed run draws the same noise
    for batch in updater.accumulate(next(setup.batches)):
        image, text = map(pairs.space.to_model, pairs.embed(batch))  # (B, D), (B, E)
        t = 1 - torch.rand(len(image), device=world.device)
        drop_text = torch.rand(len(image), device=world.device) < config.text_dropout
        with world.autocast():
            loss = prior_loss(setup.net, image, text, t, torch.randn_like(image), drop_text).loss
        updater.backward(loss)
        run.log.record(loss=loss)

    # An update that loss scaling skips moves neither the warm-up nor the average.
    warmup = config.in_steps(config.warmup_steps)
    lr = learning_rate(updater.applied + 1, lr=config.lr, warmup_steps=warmup)
    lr *= config.cooling(step)
    if updater.step(lr=lr):
        setup.ema.update()
        setup.post_hoc.update()
    run.log.record(lr=lr, grad_norm=updater.grad_norm)


if __name__ == "__main__":
    command(lambda: train(parse_training(Config)))()
