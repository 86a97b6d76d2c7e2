"""A UNet together with its schedule and pixel transform, which is enough to draw images."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import count
from typing import Any

import torch
from torch import Tensor

from gencore.processes import World
from seqaware_ddpm.design import Design, Diffusion, Sampling
from seqaware_ddpm.objective import NoisePredictor
from seqaware_ddpm.pixels import data_transform, inverse_data_transform
from seqaware_ddpm.sampler import plan_steps, sample_images
from seqaware_ddpm.schedule import alpha_bars, beta_schedule
from seqaware_ddpm.unet import UNet


class DDPM(UNet):
    """Has the UNet's state dict. `betas` stays on the CPU, where the sampler reads it."""

    def __init__(self, design: Design) -> None:
        design.check()
        sizes = asdict(design.model)
        channels = sizes.pop("channels")
        super().__init__(in_channels=channels, out_ch=channels, **sizes)
        self.design = design
        self.betas = _betas(design.diffusion)

    def noise_predictor(self, net: NoisePredictor) -> NoisePredictor:
        """The noise that follows from the output of `net`: this model, or a wrapper around it."""
        kind = self.design.diffusion.prediction_type
        if kind == "epsilon":
            return net
        signals = alpha_bars(self.betas).to(self.conv_in.weight.device)

        def predict(x: Tensor, t: Tensor) -> Tensor:
            signal, output = signals[t][:, None, None, None], net(x, t)
            if kind == "sample":
                return (x - signal.sqrt() * output) / (1 - signal).sqrt()
            return signal.sqrt() * output + (1 - signal).sqrt() * x

        return predict

    def from_bytes(self, images: Tensor) -> Tensor:
        """uint8 training images as x0. Dequantization draws from the global generator."""
        x, pixels = images / 255, self.design.pixels
        return data_transform(
            x,
            rescaled=pixels.rescaled,
            logit_transform=pixels.logit_transform,
            uniform_noise=torch.rand_like(x) if pixels.uniform_dequantization else None,
            gaussian_noise=torch.randn_like(x) if pixels.gaussian_dequantization else None,
        )

    def sample(self, seeds: Iterable[int], **changes: Any) -> Tensor:
        """An image in [0, 1] for each seed. `changes` are to the stored sampler: `timesteps=10`."""
        sampling = self.design.sampler(**changes)
        batches = _in_batches(list(seeds), sampling.batch_size)
        return torch.cat([self._draw(batch, sampling) for batch in batches])

    def sample_share(
        self, seeds: Sequence[int], sampling: Sampling, world: World
    ) -> Iterator[tuple[Sequence[int], Tensor]]:
        """This rank's stretch of the seeds and their images, batch by batch."""
        from tqdm import tqdm

        start, stop = (len(seeds) * rank // world.size for rank in (world.rank, world.rank + 1))
        batches = _in_batches(seeds[start:stop], sampling.batch_size)
        hidden = None if world.is_main else True
        for batch in tqdm(batches, "Sampling", unit="batch", delay=2, leave=False, disable=hidden):
            with world.autocast():
                images = self._draw(batch, sampling)
            yield batch, images

    def sample_all(self, seeds: Sequence[int], sampling: Sampling, world: World) -> Tensor:
        """The images of all ranks, in the order of the seeds and on the CPU. Collective."""
        none = torch.empty(0, self.in_channels, self.image_size, self.image_size)
        mine = [images.cpu() for _, images in self.sample_share(seeds, sampling, world)]
        return world.concatenate(torch.cat([none, *mine]))

    def check_sampler(self, sampling: Sampling) -> None:
        plan_steps(self.betas, **_sampler_arguments(sampling))

    def _draw(self, seeds: Sequence[int], sampling: Sampling) -> Tensor:
        # Each image has its own generator, on the CPU: neither batch nor device changes its noise.
        generators = [torch.Generator().manual_seed(int(seed)) for seed in seeds]
        shape, device = (
            (self.in_channels, self.image_size, self.image_size),
            self.conv_in.weight.device,
        )
        noise = (
            torch.stack([torch.randn(shape, generator=own) for own in generators]).to(device)
            for _ in count()
        )
        arguments = _sampler_arguments(sampling)
        predictor = self.noise_predictor(self)
        x = sample_images(predictor, next(noise), self.betas, step_noise=noise, **arguments)
        pixels = self.design.pixels
        return inverse_data_transform(
            x, rescaled=pixels.rescaled, logit_transform=pixels.logit_transform
        )


def _betas(diffusion: Diffusion) -> Tensor:
    if diffusion.trained_betas is not None:
        return torch.tensor(diffusion.trained_betas, dtype=torch.float32, device="cpu")
    return beta_schedule(
        diffusion.beta_schedule,
        beta_start=diffusion.beta_start,
        beta_end=diffusion.beta_end,
        num_timesteps=diffusion.num_diffusion_timesteps,
    )


def _sampler_arguments(sampling: Sampling) -> dict[str, Any]:
    kinds = {"sample_type": sampling.sample_type, "skip_type": sampling.skip_type}
    return {"steps": sampling.timesteps, "eta": sampling.eta, **kinds}


def _in_batches(seeds: Sequence[int], size: int) -> list[Sequence[int]]:
    return [seeds[start : start + size] for start in range(0, len(seeds), size)]
