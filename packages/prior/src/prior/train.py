"""Train the prior, as `scripts/train_prior_v1.py` of Arroz-Con-Cosas does."""

from pathlib import Path
from typing import Any

import torch

from gencore.data import with_dataset
from gencore.processes import on_every_rank, open_world
from gencore.runs import Run, within_budget
from gencore.training import EMA, Updater, distribute, fast_optimizer
from prior.build import model_and_pairs
from prior.config import Config
from prior.method.objective import learning_rate, prior_loss
from prior.pipeline import describe
from prior.preview import Preview
from prior.scores.validation import make_validation


@on_every_rank
@within_budget
def train(config: Config, data: Any = None) -> Path:
    """Train on `config.data` or the dataset `data`, or resume. Returns `config.run_dir`."""
    config = with_dataset(config, data)
    with open_world(config) as world, Run(config, world) as run:
        model, pairs, config = model_and_pairs(run, world)
        space = pairs.space
        ema = EMA(model, config.ema_decay, start=config.ema_start)
        post_hoc = run.post_hoc_ema(model)
        net = distribute(model, world, config, blocks=model.blocks, half_blocks=model.blocks)
        optimizer = fast_optimizer(
            torch.optim.AdamW,
            model.parameters(),
            world,
            betas=config.betas,
            eps=config.eps,
            weight_decay=config.weight_decay,
        )
        updater = Updater.configured(net, optimizer, world, config)
        validation = make_validation(run, world, pairs)
        batches = run.batches(
            pairs.source, pairs.training_transform(), pairs.keep, validation.share
        )
        preview = Preview(pairs, config, world)

        run.resume(
            {"model": model, "updater": updater, "ema": ema, "data": batches},
            description=describe(model.sizes(), space),
            export={"ema": ""},
            config=config,
        )
        for step in run.steps():
            world.seed(config.seed, step, world.rank)  # so a resumed run draws the same noise
            for batch in updater.accumulate(next(batches)):
                image, text = map(space.to_model, pairs.embed(batch))  # (B, D), (B, E)
                t = 1 - torch.rand(len(image), device=world.device)
                drop_text = torch.rand(len(image), device=world.device) < config.text_dropout
                with world.autocast():
                    loss = prior_loss(net, image, text, t, torch.randn_like(image), drop_text).loss
                updater.backward(loss)
                run.log.record(loss=loss)

            # An update that loss scaling skips moves neither the warm-up nor the average.
            update = updater.applied + 1
            lr = learning_rate(update, lr=config.lr, warmup_steps=config.warmup_updates)
            if updater.step(lr=lr):
                ema.update()
                post_hoc.update()
            run.log.record(lr=lr, grad_norm=updater.grad_norm)

            if run.is_due(step, config.sample_every):
                with run.stop.cutting_short():
                    preview.show(ema.module(needed=world.is_main), step, run.log)
            validation.update(step, ema)
            run.end_step(step)  # logs and saves when due, and stops after a signal
        return run.finish()


if __name__ == "__main__":
    from prior import cli

    cli.train()
