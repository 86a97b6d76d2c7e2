"""Train Paella's U-Net, as `paella.py` of the original does."""

import os
from pathlib import Path
from typing import Any

import torch

from gencore.data import Cache, IndexedSource, with_dataset
from gencore.processes import on_every_rank, open_world
from gencore.runs import Run, within_budget
from gencore.training import EMA, Updater, distribute
from paella.build import make_optimizer, model_and_examples
from paella.config import Config
from paella.data.tokenizer import PREFIX
from paella.method.objective import cooldown, denoising_loss, one_cycle
from paella.pipeline import describe
from paella.preview import Preview
from paella.scores.validation import make_validation


def train(config: Config, data: Any = None) -> Path:
    """Train on `config.data` or the dataset `data`, or resume. Returns `config.run_dir`."""
    if config.devices:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, config.devices))
    return train_rank(config.resolved(), data)


@on_every_rank
@within_budget
def train_rank(config: Config, data: Any) -> Path:
    config = with_dataset(config, data)
    with open_world(config) as world, Run(config, world) as run:
        model, examples = model_and_examples(run, world)
        config, tokenizer, source = examples.config, examples.tokenizer, examples.source
        preview = Preview(examples, world)
        if config.cache and isinstance(source, IndexedSource) and not isinstance(source, Cache):
            with run.caching(source) as (folder, ranks, part):
                examples = examples.cached(folder, ranks, part)

        ema = EMA(model, config.ema_decay, warmup=True)
        post_hoc = run.post_hoc_ema(model)
        net = distribute(model, world, config, blocks=model.layers(), half_blocks=model.layers())
        updater = Updater.configured(net, make_optimizer(model, config, world), world, config)
        validation = make_validation(run, world, examples)
        transform = examples.transform(training=True)
        batches = run.batches(examples.source, transform, examples.keep, validation.share)

        parts = {
            "model": model,
            "updater": updater,
            "data": batches,
            "tokenizer": tokenizer.network,
        }
        run.resume(
            {**parts, "ema": ema} if config.ema_decay else parts,
            description=describe(model, tokenizer, config),
            export={"ema" if config.ema_decay else "model": "", "tokenizer": PREFIX},
            config=config,
        )
        for step in run.steps():
            world.seed(config.seed, step, world.rank)  # so a resumed run draws the same noise
            for batch in updater.accumulate(next(batches)):
                with world.autocast():
                    tokens, text = examples.encode(batch, draw=True)  # (B, H, W)
                r = torch.rand(len(tokens), device=world.device)
                uniform = torch.rand(tokens.shape, device=world.device)
                noise = torch.randint_like(tokens, tokenizer.vocabulary)
                drop = torch.rand_like(r) < config.text_dropout
                with world.autocast():
                    loss, accuracy = denoising_loss(
                        net, tokens, *text, r, uniform, noise, drop, config.label_smoothing
                    )
                updater.backward(loss)
                run.log.record(loss=loss, accuracy=accuracy)
                run.log.record_exp(perplexity=loss)

            lr, beta1 = one_cycle(
                updater.applied, config.max_steps, config.lr, config.finetune, config.warmup_steps
            )
            lr *= cooldown(step, config.max_steps, config.cooldown_share)
            if updater.step(lr=lr, betas=(beta1, config.beta2)):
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
    from paella import cli

    cli.train()
