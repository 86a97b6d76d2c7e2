"""Train the tokenizer, as `train_vqvae_hpu.py` of ControlVAR sets out to."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gencore.data import with_dataset
from gencore.processes import on_every_rank, open_world
from gencore.runs import Run, within_budget
from gencore.training import EMA, distribute
from vqvae_hpu.build import describe, make_updater, model_and_data
from vqvae_hpu.config import Config
from vqvae_hpu.data.transforms import images_and_masks
from vqvae_hpu.method.code_revival import Codebooks
from vqvae_hpu.method.discriminator import DiscriminatorPass
from vqvae_hpu.method.layers import blocks_of
from vqvae_hpu.method.lr_schedule import in_steps, lr_factor
from vqvae_hpu.method.objective import reals_and_fakes
from vqvae_hpu.original.checkpoints import DISCRIMINATOR
from vqvae_hpu.preview import Monitor
from vqvae_hpu.scores.validation import make_validation


@on_every_rank
@within_budget
def train(config: Config, data: Any = None) -> Path:
    """Train on `config.data` or the dataset `data`, or resume. Returns `config.run_dir`."""
    config = with_dataset(config, data)
    with open_world(config) as world, Run(config, world) as run:
        gan, dataset, config = model_and_data(run, world)
        validation = make_validation(run, world, gan, dataset, config)
        transform = dataset.training_transform(config.augment)
        batches = run.batches(dataset.source, transform, None, validation.share)
        monitor = Monitor(gan, dataset, config, world)
        vqvae, d_pass = gan.vqvae, DiscriminatorPass(gan.discriminator)
        codebooks = Codebooks(vqvae, world.rank, world.size)
        blocks, unused = blocks_of(vqvae), vqvae.quantize.has_unused_phi
        ema = EMA(vqvae, config.ema_decay, warmup=True)
        post_hoc = run.post_hoc_ema(vqvae)
        g_net = distribute(
            vqvae, world, config, blocks=blocks, half_blocks=blocks, unused_parameters=unused
        )
        d_net = distribute(d_pass, world, replace(config, sharding="ddp"))  # too small to split
        g_updater = make_updater(g_net, config, world)
        d_updater = make_updater(d_net, config, world)

        done = run.resume(
            {
                "vqvae": vqvae,
                "g_updater": g_updater,
                "codebooks": codebooks,
                "discriminator": gan.discriminator,
                "d_updater": d_updater,
                "data": batches,
                **({"ema": ema} if config.ema_decay else {}),
            },
            description=describe(config),
            export={"ema" if config.ema_decay else "vqvae": "", "discriminator": DISCRIMINATOR},
            config=config,
        )
        if d_updater.applied and config.disc_start < 1:  # extending a run must not send it away
            gan.disc_start = min(gan.disc_start, done)
        warmup = in_steps(config.lr_warmup_steps, config.max_steps)

        for step in run.steps():
            if config.continuous:  # the only model here that draws noise, which a resume repeats
                world.seed(config.seed, step, world.rank)
            t = step - 1  # the schedule and `disc_start` count the steps before this one
            if config.dry_run:  # time steps from all over the run, as their cost differs
                t = int((config.max_steps - 1) * (1 - 0.618 * t % 1))
            lr = config.lr * lr_factor(config.lr_scheduler, t, warmup, config.max_steps, config.lr)
            pairs = []
            for batch in g_updater.accumulate(next(batches)):
                images, masks = images_and_masks(batch)  # (B, 3, S, S) in [-1, 1]
                with world.autocast():
                    g = gan.generator_loss(images, masks, t, net=g_net)
                g_updater.backward(g.total)
                pairs.append(reals_and_fakes(images, masks, g.output))
                run.log.record(loss=g.total, nll=g.nll, pixel=g.pixel, vq_loss=g.output.vq_loss)
                if gan.perceptual:
                    run.log.record(perceptual=g.perceptual)
                if gan.is_adversarial(t):
                    run.log.record(g_loss=g.g_loss, d_weight=g.d_weight)
            if g_updater.step(lr=lr):
                ema.update()
                post_hoc.update()

            if gan.is_adversarial(t):
                for reals, fakes in d_updater.accumulate(pairs):
                    with world.autocast():
                        d = gan.discriminator_loss(reals, fakes, t, net=d_net)
                    d_updater.backward(d.total)
                    run.log.record(d_loss=d.total, real=d.logits_real, fake=d.logits_fake)
                if not d_updater.step(lr=lr):
                    d_pass.forget_overflow()

            if config.revive_every and step % config.revive_every == 0:
                run.log.record(revived=codebooks.revive(config.seed, step))
            run.log.record(lr=lr, grad_norm=g_updater.grad_norm, **codebooks.usage(len(images)))
            if run.is_due(step, config.sample_every):
                with run.stop.cutting_short():
                    monitor.show(ema.module(), step, run.log)
            elif run.is_due(step, monitor.every):
                with run.stop.cutting_short():
                    monitor.score(ema.module(), step, run.log)
            validation.update(step, ema)
            run.end_step(step)  # logs and saves when due, and stops after a signal
        return run.finish()


if __name__ == "__main__":
    from vqvae_hpu import cli

    cli.train()
