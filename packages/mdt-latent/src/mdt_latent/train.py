"""Train a diffusion transformer, as `train.py` of CompVis/tread does."""

from pathlib import Path
from typing import Any

from gencore.data import with_dataset
from gencore.processes import on_every_rank, open_world
from gencore.runs import Run, within_budget
from gencore.training import EMA, Updater
from mdt_latent.build import make_optimizer, set_up
from mdt_latent.config import Config
from mdt_latent.preview import Monitor
from mdt_latent.scores.validation import make_validation


@on_every_rank
@within_budget
def train(config: Config, data: Any = None) -> Path:
    """Train on `config.data` or the dataset `data`, or resume. Returns `config.run_dir`."""
    config = with_dataset(config, data)
    with open_world(config) as world, Run(config, world) as run:
        setup = set_up(run, world)
        config, data, model = setup.config, setup.data, setup.model
        validation = make_validation(run, world, setup)
        batches = run.batches(data.source, data.transform, val_share=validation.share)
        monitor = Monitor(model, data, config, world, run.folder)
        ema = EMA(model, config.ema_decay, warmup=config.ema_warmup)
        post_hoc = run.post_hoc_ema(model)
        net = setup.distributed(world)
        updater = Updater.configured(net, make_optimizer(model, config, world), world, config)

        run.resume(
            {"model": model, "updater": updater, "ema": ema, "data": batches, **setup.frozen},
            description=setup.description,
            export={"ema": ""} | {name: f"{name}." for name in setup.frozen},
            config=config,
            done=setup.hand_over(ema, updater),
        )
        for step in run.steps():
            world.seed(config.seed, step, world.rank)  # so a resumed run draws the same noise
            for batch in updater.accumulate(next(batches)):
                examples = data.examples(batch)  # latents (B, C, S, S) and their conditions
                with world.autocast():
                    losses = setup.objective(net, **examples)  # in method/objective.py or flow.py
                updater.backward(losses["loss"])
                run.log.record(**losses)

            lr = config.learning_rate(step)
            if updater.step(lr=lr):
                ema.update()
                post_hoc.update()
            run.log.record(lr=lr, grad_norm=updater.grad_norm)

            if run.is_due(step, config.sample_every):
                with run.stop.cutting_short():
                    monitor.show(ema.module(), step, run.log)
            if run.is_due(step, config.eval.every):
                with run.stop.cutting_short():
                    monitor.score(ema.module(), step, run.log)
            validation.update(step, ema)
            run.end_step(step)  # logs and saves when due, and stops after a signal
        return run.finish()


if __name__ == "__main__":
    from mdt_latent import cli

    cli.train()
