"""Train a DDPM with the sequence-aware loss, in the order of SA-DPM's `train_ddp.py`."""

from functools import partial
from pathlib import Path
from typing import Any

from gencore.command import command
from gencore.data import with_dataset
from gencore.processes import on_every_rank, open_world
from gencore.runs import Run, dry_run, plan_budget
from gencore.settings import parse_training
from seqaware_ddpm.build import Setup, open_inputs
from seqaware_ddpm.config import Config
from seqaware_ddpm.original.log_folder import save_snapshot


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
    run, updater, ema = setup.run, setup.updater, setup.ema
    config, world = run.config, run.world
    world.seed(config.seed, step, world.rank)  # so a resumed run draws the same noise
    for batch in updater.accumulate(next(setup.batches)):
        x0 = setup.process.from_bytes(batch["image"])  # (B, C, H, W)
        with world.autocast():
            losses = setup.objective(setup.predictor, x0)  # in method/objective.py
        updater.backward(losses["loss"])
        run.log.record(**losses)

    lr = config.learning_rate(updater.applied + 1)
    if updater.step(lr=lr):
        ema.update()
        setup.post_hoc.update()
    run.log.record(lr=lr, grad_norm=updater.grad_norm)
    if config.reaches(step, parts=10):  # a tenth of the run
        setup.guide.keep(ema.module)

    if setup.epoch_steps and config.snapshot_freq and step % setup.epoch_steps == 0:
        epoch = step // setup.epoch_steps - 1  # the original counts from 0
        if epoch % config.snapshot_freq == 0:
            save_snapshot(ema.module(), run.folder, epoch, world)


if __name__ == "__main__":
    command(lambda: train(parse_training(Config)))()
