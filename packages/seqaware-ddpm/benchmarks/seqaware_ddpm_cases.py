"""A step with two passes and with one, and DDIM, against the original and diffusers."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import seqaware_ddpm_baseline as baseline
import torch
import torch.nn.functional as F
from torch import Tensor

from gencore.layers import swap_in_cpu_kernels
from gencore.settings import flatten, sides, updated
from gencore.training import Updater, distribute
from gencore_benchmarking import Bench, Case, Scale, Step
from seqaware_ddpm import Config, antithetic_timesteps, beta_schedule, sample_images
from seqaware_ddpm.build import make_average, optimizer_for
from seqaware_ddpm.method.noise_schedule import alpha_bars
from seqaware_ddpm.method.objective import sequence_losses
from seqaware_ddpm.pipeline import Process, new_network

_DDIM_STEPS = 5
# Changes to the CIFAR-10 model, and the batch. cpu has a quarter of the widths and of the groups.
_SIZES: dict[str, tuple[dict[str, Any], int]] = {
    "tiny": ({"image_size": 16, "ch": 8, "ch_mult": (1, 2), "num_groups": 2}, 2),
    "cpu": ({"ch": 32, "num_groups": 8}, 16),
    "gpu": ({}, 64),
}


def cases(scale: Scale) -> Iterator[Case]:
    config = settings(scale)
    size, batch = config.design().model, config.global_batch_size
    about = f"CIFAR-10's UNet at width {size.ch}, {size.image_size} px, batch {batch}"
    yield Case(
        name="k2",
        about=f"{about}, K = 2",
        samples=batch,
        ours=partial(_ours, config, 2),
        baselines={"original": partial(_original, config, 2)},
        targets={"original": 1.2},
        compiles=True,
    )
    yield Case(
        name="k1",
        about=f"{about}, a plain DDPM",
        samples=batch,
        ours=partial(_ours, config, 1),
        baselines={
            "original": partial(_original, config, 1),
            "diffusers": partial(_diffusers, config),
        },
        targets={"diffusers": 1.2},
        compiles=True,
    )
    yield Case(
        name="sampler",
        about=f"{about}, {_DDIM_STEPS} DDIM steps",
        samples=batch,
        ours=partial(_our_sampler, config),
        baselines={
            "original": partial(_original_sampler, config),
            "diffusers": partial(_diffusers_sampler, config),
        },
        targets={"original": 1.2, "diffusers": 1.2},
    )


def settings(scale: Scale) -> Config:
    changes, batch = _SIZES[scale]
    config = Config.from_layers({"preset": "original"})
    return updated(
        config, Config.translate(flatten({"model": changes, "global_batch_size": batch}))
    )


def original_unet(config: Config) -> baseline.UNet:
    sizes = asdict(config.design().model)
    del sizes["channels"], sizes["resamp_with_conv"], sizes["architecture"], sizes["coarsening"]
    return baseline.UNet(**sizes)


def peer(config: Config) -> Any:
    from diffusers import UNet2DModel

    from seqaware_ddpm.original.diffusers import network_settings

    return UNet2DModel.from_config(network_settings(config.design().model))


def _shape(config: Config) -> tuple[int, ...]:
    return config.global_batch_size, 3, *sides(config.design().model.image_size)


def _images(config: Config, bench: Bench) -> Tensor:
    dice = torch.Generator().manual_seed(0)
    images = torch.randint(256, _shape(config), dtype=torch.uint8, generator=dice)
    return images.to(bench.world.device)


def _ours(config: Config, passes: int, bench: Bench) -> Step:
    world = bench.world
    model = swap_in_cpu_kernels(new_network(config.design())).to(world.device)
    ema = make_average(model, config)
    net = distribute(model, world, bench.config, blocks=model.blocks())
    optimizer = optimizer_for(model, config, world)
    updater = Updater(net, optimizer, world, max_grad_norm=config.max_grad_norm)
    process = Process(config.design())
    images, signals = _images(config, bench), alpha_bars(process.betas).to(world.device)

    def step() -> None:
        x0 = process.from_bytes(images)
        noise = torch.randn(passes, *x0.shape, device=world.device)
        draws = torch.randint(len(signals), (len(x0) // 2 + 1,), device=world.device)
        t = antithetic_timesteps(draws, len(x0), len(signals))
        with world.autocast():
            losses = sequence_losses(net, x0, t, noise, signals, lamda=float(passes > 1))
        updater.backward(losses.loss)
        if updater.step(lr=config.lr):
            ema.update()

    return step


def _original(config: Config, passes: int, bench: Bench) -> Step:
    device = bench.world.device
    model, betas = original_unet(config).to(device), beta_schedule("linear").to(device)
    step = baseline.trainer(model, betas, passes, bench.world.autocast)
    return partial(step, _images(config, bench) / 255)


def _diffusers(config: Config, bench: Bench) -> Step:
    """The step of diffusers' example of unconditional training."""
    from diffusers import DDPMScheduler
    from diffusers.training_utils import EMAModel

    model, scheduler = peer(config).to(bench.world.device), DDPMScheduler()
    optimizer = torch.optim.Adam(model.parameters(), config.lr)
    average = EMAModel(model.parameters())
    x0 = _images(config, bench) / 127.5 - 1

    def step() -> float:
        noise, t = torch.randn_like(x0), torch.randint(1000, (len(x0),), device=x0.device)
        with bench.world.autocast():
            predicted = model(scheduler.add_noise(x0, noise, t), t).sample
        loss = F.mse_loss(predicted.float(), noise)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        average.step(model.parameters())
        return loss.item()

    return step


def _our_sampler(config: Config, bench: Bench) -> Step:
    model = swap_in_cpu_kernels(new_network(config.design())).to(bench.world.device).eval()
    betas = Process(config.design()).betas

    def step() -> Tensor:
        noise = torch.randn(_shape(config), device=bench.world.device)
        with bench.world.autocast():
            return sample_images(model, noise, betas, steps=_DDIM_STEPS).cpu()

    return step


def _original_sampler(config: Config, bench: Bench) -> Step:
    device = bench.world.device
    model, betas = original_unet(config).to(device).eval(), beta_schedule("linear").to(device)

    def step() -> Tensor:
        noise = torch.randn(_shape(config), device=device)
        with bench.world.autocast():
            return baseline.sample(model, noise, betas, _DDIM_STEPS)

    return step


def _diffusers_sampler(config: Config, bench: Bench) -> Step:
    from diffusers import DDIMPipeline, DDIMScheduler

    model = peer(config).to(bench.world.device).eval()
    pipeline = DDIMPipeline(model, DDIMScheduler(clip_sample=False))
    pipeline.set_progress_bar_config(disable=True)

    def step() -> object:
        with bench.world.autocast():
            batch = config.global_batch_size
            return pipeline(batch, num_inference_steps=_DDIM_STEPS, output_type="np")

    return step
