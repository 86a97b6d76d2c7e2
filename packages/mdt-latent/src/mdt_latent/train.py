"""Train a diffusion transformer, as `train.py` of CompVis/tread does."""

from pathlib import Path

import torch

from gencore.processes import on_every_rank, open_world
from gencore.runs import Run, within_budget
from gencore.training import EMA, Updater, distribute
from mdt_latent.build import make_optimizer, set_up
from mdt_latent.config import Config
from mdt_latent.method.objective import edm_loss, training_sigmas
from mdt_latent.scores.monitor import Monitor


@on_every_rank
@within_budget
def train(config: Config) -> Path:
    """Train, or resume the run in `config.run_dir`. Returns that folder."""
    with open_world(config) as world, Run(config, world) as run:
        setup = set_up(run, world)
        config, data, model, dropping = setup.config, setup.data, setup.model, setup.dropping
        batches = run.batches(data.source, data.transform)
        monitor = Monitor(model, data, config, world, run.folder)
        ema = EMA(model, config.ema_decay, warmup=config.ema_warmup)
        post_hoc = run.post_hoc_ema(model)
        net = distribute(
            model,
            world,
            config,
            blocks=[*model.blocks, *model.decoder_blocks],
            unused_parameters=bool(model.decoder_blocks) and not dropping.mask_ratio,  # mask_token
        )
        updater = Updater.configured(net, make_optimizer(model, config, world), world, config)

        run.resume(
            {"model": model, "updater": updater, "ema": ema, "data": batches},
            description=setup.description,
            export={"ema": ""},
            config=config,
            done=setup.hand_over(ema, updater),
        )
        for step in run.steps():
            world.seed(config.seed, step, world.rank)  # so a resumed run draws the same noise
            for batch in updater.accumulate(next(batches)):
                latents = data.latents(batch)  # (B, C, S, S)
                normal = torch.randn(len(latents), device=world.device)
                with world.autocast():
                    losses = edm_loss(
                        net,
                        latents,
                        batch.get("label"),
                        sigma=training_sigmas(normal, config.p_mean, config.p_std),
                        noise=torch.randn_like(latents),
                        drop=torch.rand_like(normal) < config.class_drop_prob,
                        mae_loss_coef=config.mae_loss_coef,
                        sigma_data=config.sigma_data,
                        **dropping.draw(len(latents), world.device),
                    )
                loss, denoising, reconstruction = (term.mean() for term in losses)
                updater.backward(loss)
                run.log.record(loss=loss)
                if dropping.mask_ratio:
                    run.log.record(denoising=denoising, reconstruction=reconstruction)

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
                    monitor.evaluate(ema.module(), step, run.log)
            run.end_step(step)  # logs and saves when due, and stops after a signal
        return run.finish()


if __name__ == "__main__":
    from mdt_latent import cli

    cli.train()
