"""Train the tokenizer, as `train_vqvae_hpu.py` of ControlVAR sets out to."""

from functools import partial
from pathlib import Path
from typing import Any

from gencore.command import command
from gencore.data import with_dataset
from gencore.processes import on_every_rank, open_world
from gencore.runs import Run, dry_run, plan_budget
from gencore.settings import parse_training
from vqvae_hpu.build import Setup, open_inputs
from vqvae_hpu.config import Config
from vqvae_hpu.data.transforms import images_and_masks
from vqvae_hpu.method.lr_schedule import lr_factor
from vqvae_hpu.method.objective import reals_and_fakes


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
    run, gan, g_updater, d_updater = setup.run, setup.gan, setup.g_updater, setup.d_updater
    config, world = run.config, run.world
    if config.continuous:  # the only model here that draws noise, which a resume repeats
        world.seed(config.seed, step, world.rank)
    t = step - 1  # the schedule and `disc_start` count the steps before this one
    warmup = config.in_steps(config.warmup_steps)
    lr = config.lr * lr_factor(config.lr_scheduler, t, warmup, config.length_at(step), config.lr)
    lr *= config.cooling(step)
    pairs = []
    for batch in g_updater.accumulate(next(setup.batches)):
        images, masks = images_and_masks(batch)  # (B, 3, S, S) in [-1, 1]
        with world.autocast():
            g = gan.generator_loss(images, masks, t, net=setup.g_net)
        g_updater.backward(g.total)
        pairs.append(reals_and_fakes(images, masks, g.output))
        run.log.record(loss=g.total, nll=g.nll, pixel=g.pixel, vq_loss=g.output.vq_loss)
        if gan.perceptual:
            run.log.record(perceptual=g.perceptual)
        if gan.is_adversarial(t):
            run.log.record(g_loss=g.g_loss, d_weight=g.d_weight)
    if g_updater.step(lr=lr):
        setup.ema.update()
        setup.post_hoc.update()

    if gan.is_adversarial(t):
        for reals, fakes in d_updater.accumulate(pairs):
            with world.autocast():
                d = gan.discriminator_loss(reals, fakes, t, net=setup.d_net)
            d_updater.backward(d.total)
            run.log.record(d_loss=d.total, real=d.logits_real, fake=d.logits_fake)
        if not d_updater.step(lr=lr):
            setup.d_pass.forget_overflow()

    if config.revive_every and step % config.revive_every == 0:
        run.log.record(revived=setup.codebooks.revive(config.seed, step))
    run.log.record(lr=lr, grad_norm=g_updater.grad_norm, **setup.codebooks.usage(len(images)))


if __name__ == "__main__":
    command(lambda: train(parse_training(Config)))()
