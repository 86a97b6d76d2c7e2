"""Train a DDPM with the sequence-aware loss, in the order of SA-DPM's `train_ddp.py`."""

from pathlib import Path
from typing import Any

from gencore.data import with_dataset
from gencore.processes import on_every_rank, open_world
from gencore.runs import Run, within_budget
from gencore.settings import to_plain
from gencore.training import Updater, distribute
from seqaware_ddpm import build
from seqaware_ddpm.config import Config
from seqaware_ddpm.data.images import Squares
from seqaware_ddpm.original import log_folder
from seqaware_ddpm.preview import Monitor
from seqaware_ddpm.process import Process
from seqaware_ddpm.scores.validation import make_validation


@on_every_rank
@within_budget
def train(config: Config, data: Any = None) -> Path:
    """Train on `config.data` or the dataset `data`, or resume. Returns `config.run_dir`."""
    config = with_dataset(config, data)
    with open_world(config) as world, Run(config, world) as run:
        inherited = log_folder.checkpoint_to_take_over(run)
        model, source, config = build.model_and_images(run, world)
        squares = Squares(model.image_size, flip=config.random_flip, channels=model.in_channels)
        process = Process(config.design())
        validation = make_validation(run, world, process, source)
        batches = run.batches(source, squares, val_share=validation.share)
        config = config.with_length(batches.samples_per_epoch)
        epoch_steps = build.epoch_steps(config, batches.samples_per_epoch)

        ema = build.make_average(model, config)
        guide = build.make_guide(config, world)
        monitor = Monitor(model, source, config, world, guide.network)
        post_hoc = run.post_hoc_ema(model)
        net = distribute(model, world, config, blocks=model.blocks(), half_blocks=model.blocks())
        optimizer = build.make_optimizer(model, config.optim, world)
        updater = Updater.configured(net, optimizer, world, config)
        done = 0
        if inherited:
            done = log_folder.take_over(inherited, model, updater, ema, config, epoch_steps)
        run.resume(
            {"model": model, "updater": updater, "ema": ema, "data": batches, **guide.parts},
            description=to_plain(process.design),
            export={"ema": "", **guide.prefixes},
            config=config,
            done=done,
        )

        objective = build.make_objective(process, config, world)
        predictor = process.noise_predictor(net, world.device)  # `net`, if it puts out the noise
        for step in run.steps():
            world.seed(config.seed, step, world.rank)  # so a resumed run draws the same noise
            for batch in updater.accumulate(next(batches)):
                x0 = process.from_bytes(batch["image"])  # (B, C, S, S)
                with world.autocast():
                    losses = objective(predictor, x0)  # in method/objective.py
                updater.backward(losses["loss"])
                run.log.record(**losses)

            lr = config.learning_rate(updater.applied + 1)
            if updater.step(lr=lr):
                ema.update()
                post_hoc.update()
            run.log.record(lr=lr, grad_norm=updater.grad_norm)
            guide.update(step, ema.module)

            if epoch_steps and config.snapshot_freq and step % epoch_steps == 0:
                epoch = step // epoch_steps - 1  # the original counts from 0
                if epoch % config.snapshot_freq == 0:
                    log_folder.save_snapshot(ema.module(), run.folder, epoch, world)
            if run.is_due(step, config.sample_every):
                with run.stop.cutting_short():
                    monitor.show(ema.module(), step, run.log)
            if run.is_due(step, config.evaluation.every):
                with run.stop.cutting_short():
                    monitor.score(ema.module(), step, run.log)
            validation.update(step, ema)
            run.end_step(step)  # logs and saves when due, and stops after a signal
        return run.finish()


if __name__ == "__main__":
    from seqaware_ddpm import cli

    cli.train()
