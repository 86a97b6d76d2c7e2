"""Train a diffusion transformer, as `train.py` of CompVis/tread does."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

from gencore.command import command
from gencore.data import with_dataset
from gencore.processes import on_every_rank, open_world
from gencore.runs import Run, dry_run, plan_budget
from mdt_latent.build import Setup
from mdt_latent.config import Config
from mdt_latent.inputs import open_inputs
from mdt_latent.original.command_line import parse_jobs, run_jobs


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
    run, updater = setup.run, setup.updater
    config, world = run.config, run.world
    world.seed(config.seed, step, world.rank)  # so a resumed run draws the same noise
    for batch in updater.accumulate(next(setup.batches)):
        examples = setup.data.examples(batch)  # latents (B, C, H, W) and their conditions
        with world.autocast():
            losses = setup.objective(setup.net, **examples)  # in method/objective.py or flow.py
        updater.backward(losses["loss"])
        run.log.record(**losses)

    lr = config.learning_rate(step)
    if updater.step(lr=lr):
        setup.ema.update()
        setup.post_hoc.update()
    run.log.record(lr=lr, grad_norm=updater.grad_norm)


if __name__ == "__main__":
    command(lambda: run_jobs(parse_jobs(sys.argv[1:]), train))()
