"""A trained model: load it, whoever wrote it, and generate images from seeds."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from gencore import UserError
from gencore.editing import Edit
from gencore.layers import swap_in_cpu_kernels
from gencore.pictures import to_uint8
from gencore.processes import World
from gencore.runs import SavedModel, load_into, read_model
from gencore.sampling import ipndm_sample
from gencore.settings import updated
from gencore.training import AUGMENT_LABEL_COUNT
from seqaware_ddpm.config import Config, DDPMConfig, Diffusion, Sampling
from seqaware_ddpm.method.autoguidance import PREFIX, guided
from seqaware_ddpm.method.editing import KnownImage
from seqaware_ddpm.method.light_unet import LightUNet
from seqaware_ddpm.method.noise_schedule import (
    alpha_bars,
    beta_schedule,
    karras_timesteps,
    noise_levels,
)
from seqaware_ddpm.method.objective import NoisePredictor
from seqaware_ddpm.method.pixels import data_transform, inverse_data_transform
from seqaware_ddpm.method.sampler import plan_steps, sample_images
from seqaware_ddpm.method.unet import UNet
from seqaware_ddpm.original.checkpoints import TRAINING_ONLY, read_original
from seqaware_ddpm.original.diffusers import is_pipeline, read_pipeline


class Diffuser(nn.Module):
    """A UNet with its schedule and pixel transform. `betas` stays on the CPU."""

    # From the UNet, which is a subclass's other parent.
    image_size: int
    in_channels: int
    time_features: int
    blocks: Callable[[], list[nn.Module]]

    def __init__(self, design: DDPMConfig, **more_sizes: int) -> None:
        design.check()
        super().__init__(**design.model.arguments(), **more_sizes)
        self.design = design
        self.betas = _betas(design.diffusion)
        self.guide: nn.Module | None = None

    def with_guide(self, guide: nn.Module | None) -> Self:
        """Sampling will steer away from `guide`, unless training has yet to fill in its weights."""
        self.guide = guide if guide is not None and next(guide.parameters()).any() else None
        return self

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def read_augment_labels(self) -> None:
        """Add the layer that tells how an image was augmented. Sampling does without it."""
        self.augment_proj = nn.Linear(AUGMENT_LABEL_COUNT, self.time_features, bias=False)
        nn.init.zeros_(self.augment_proj.weight)

    def forward(
        self,
        x: Tensor,
        t: Tensor,
        time_offset: Tensor | int = 0,
        augment_labels: Tensor | None = None,
    ) -> Tensor:
        if augment_labels is not None:
            time_offset = time_offset + self.augment_proj(augment_labels)
        return super().forward(x, t, time_offset)

    def noise_predictor(self, net: NoisePredictor) -> NoisePredictor:
        """The noise that follows from the output of `net`: this model, or a wrapper around it."""
        kind = self.design.diffusion.prediction_type
        if kind == "epsilon":
            return net
        alphas_cumprod = alpha_bars(self.betas).to(self.device)

        def predict(x: Tensor, t: Tensor, **labels: Tensor) -> Tensor:
            alpha_bar, output = alphas_cumprod[t][:, None, None, None], net(x, t, **labels)
            if kind == "sample":
                return (x - alpha_bar.sqrt() * output) / (1 - alpha_bar).sqrt()
            return alpha_bar.sqrt() * output + (1 - alpha_bar).sqrt() * x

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

    def generate(
        self,
        *,
        num: int = 1,
        steps: int | None = None,
        sampler: str | None = None,
        seed: int = 0,
        guidance: float | None = None,
    ) -> Tensor:
        """uint8 (num, 3, H, W), from the seeds that count up from `seed`."""
        if num < 1:
            raise UserError(f"`num` must be 1 or more, not {num}.")
        given = {"timesteps": steps, "sample_type": sampler, "guidance": guidance}
        changes = {key: value for key, value in given.items() if value is not None}
        images = self.sample(range(seed, seed + num), **changes)
        return to_uint8(images).repeat(1, 3 // self.in_channels, 1, 1).cpu()

    def sample(self, seeds: Iterable[int], **changes: Any) -> Tensor:
        """An image in [0, 1] for each seed. `changes` are to the stored sampler: `timesteps=10`."""
        sampling = self.design.sampler(**changes)
        batches = _in_batches(list(seeds), sampling.batch_size)
        return torch.cat([self._draw(batch, sampling) for batch in batches])

    def sample_share(
        self, seeds: Sequence[int], sampling: Sampling, world: World, edit: Edit | None = None
    ) -> Iterator[tuple[Sequence[int], Tensor]]:
        """This rank's stretch of the seeds and their images, batch by batch."""
        from tqdm import tqdm

        start, stop = (len(seeds) * rank // world.size for rank in (world.rank, world.rank + 1))
        batches = _in_batches(seeds[start:stop], sampling.batch_size)
        hidden = None if world.is_main else True
        for batch in tqdm(batches, "Sampling", unit="batch", delay=2, leave=False, disable=hidden):
            with world.autocast():
                images = self._draw(batch, sampling, edit)
            yield batch, images

    def sample_all(
        self, seeds: Sequence[int], sampling: Sampling, world: World, edit: Edit | None = None
    ) -> Tensor:
        """The images of all ranks, in the order of the seeds and on the CPU. Collective."""
        none = torch.empty(0, self.in_channels, self.image_size, self.image_size)
        mine = [images.cpu() for _, images in self.sample_share(seeds, sampling, world, edit)]
        return world.concatenate(torch.cat([none, *mine]))

    def check_sampler(self, sampling: Sampling) -> None:
        if sampling.sample_type == "ipndm":
            karras_timesteps(self.betas, sampling.timesteps)
        else:
            plan_steps(self.betas, **_sampler_arguments(sampling))

    def _draw(self, seeds: Sequence[int], sampling: Sampling, edit: Edit | None = None) -> Tensor:
        # Each image has its own generator, on the CPU: neither batch nor device changes its noise.
        generators = [torch.Generator().manual_seed(int(seed)) for seed in seeds]
        shape, device = (
            (self.in_channels, self.image_size, self.image_size),
            self.device,
        )
        noise = (
            torch.stack([torch.randn(shape, generator=own) for own in generators]).to(device)
            for _ in count()
        )
        predictor, start = self.noise_predictor(self._guided(sampling)), None
        if edit:
            known = self._known_image(edit, sampling)
            predictor, start = (
                known.guide(predictor, alpha_bars(self.betas).to(device)),
                known.start,
            )
        if sampling.sample_type == "ipndm":
            levels = list(
                karras_timesteps(self.betas, sampling.timesteps, sampling.sigma_min).items()
            )
            sigmas = dict(levels[edit.skipped_steps(len(levels)) if edit else 0 :])
            x, highest = next(noise), max(sigmas.values(), default=0)
            x = _multistep(predictor, start(x, 1 / (1 + highest**2)) if start else x, sigmas)
        else:
            skipped = edit.skipped_steps(sampling.timesteps) if edit else 0
            arguments = _sampler_arguments(sampling)
            arguments |= {"start": start, "skipped_steps": skipped}
            x = sample_images(predictor, next(noise), self.betas, step_noise=noise, **arguments)
        pixels = self.design.pixels
        return inverse_data_transform(
            x, rescaled=pixels.rescaled, logit_transform=pixels.logit_transform
        )

    def _guided(self, sampling: Sampling) -> NoisePredictor:
        if self.guide is None or sampling.guidance == 1:
            return self
        highest = math.inf if sampling.guidance_sigma_max is None else sampling.guidance_sigma_max
        guided_times = int((noise_levels(self.betas) <= highest).sum())
        return guided(self, self.guide, sampling.guidance, first_unguided_time=guided_times)

    def _known_image(self, edit: Edit, sampling: Sampling) -> KnownImage:
        size, device, pixels = self.image_size, self.device, self.design.pixels
        image = edit.pixels(size, size).to(device) / 255
        x0 = data_transform(
            image if self.in_channels == 3 else image.mean(1, keepdim=True),
            rescaled=pixels.rescaled,
            logit_transform=pixels.logit_transform,
        )
        from_scratch = not edit.skipped_steps(sampling.timesteps)
        return KnownImage(x0, edit.region(size, size).to(device), from_scratch)


class DDPM(Diffuser, UNet):
    """With the original's UNet."""


class LightDDPM(Diffuser, LightUNet):
    """With the UNet of the preset `modern`."""


def new_model(design: DDPMConfig) -> Diffuser:
    if design.model.architecture == "light":
        return LightDDPM(design, num_timesteps=design.diffusion.num_diffusion_timesteps)
    return DDPM(design)


def load(
    model: str | Path,
    device: str | torch.device = "cpu",
    *,
    config: str | None = None,
    ema_width: float | None = None,
    cpu_kernels: bool = True,
) -> Diffuser:
    """The averaged weights of a run, an export, a file of the original or a diffusers DDPM.

    An export or a DDPM may be on the Hub. `config` names the settings of an original's file
    that has no config.yml beside it.
    """
    return build(read_ddpm(model, config, ema_width), model, device, cpu_kernels)


def read_ddpm(
    model: str | Path, config: str | None = None, ema_width: float | None = None
) -> SavedModel:
    if ema_width is None and is_pipeline(str(model)):
        return read_pipeline(str(model))
    saved = read_model(model, Config.PACKAGE, ema_width)
    saved = saved or read_original(Path(model).expanduser(), config)
    return replace(saved, tensors={k: v for k, v in saved.tensors.items() if k != TRAINING_ONLY})


def design_of(saved: SavedModel) -> DDPMConfig:
    return updated(DDPMConfig(), saved.description)


def build(
    saved: SavedModel, origin: str | Path, device: str | torch.device, cpu_kernels: bool = False
) -> Diffuser:
    def network(tensors: Mapping[str, Tensor]) -> Diffuser:
        model = load_into(lambda: new_model(design_of(saved)), tensors, origin, device)
        return swap_in_cpu_kernels(model) if cpu_kernels else model

    own, of_guide = split_weights(saved)
    return network(own).with_guide(network(of_guide) if of_guide else None)


def split_weights(saved: SavedModel) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The UNet's own, and those of its guide, if it has one."""
    own = {name: w for name, w in saved.tensors.items() if not name.startswith(PREFIX)}
    return own, {k.removeprefix(PREFIX): w for k, w in saved.tensors.items() if k not in own}


def _multistep(predictor: NoisePredictor, noise: Tensor, sigmas: dict[int, float]) -> Tensor:
    """The solver works on y = x0 + σ · ε, which is √(1 + σ²) times what the UNet reads."""
    times = {sigma: time for time, sigma in sigmas.items()}

    def denoise(y: Tensor, sigma: float) -> Tensor:
        t = torch.full((len(y),), times[sigma], device=y.device)
        return y - sigma * predictor(y / math.hypot(1, sigma), t).to(y.dtype)

    return ipndm_sample(denoise, math.hypot(1, max(times, default=0)) * noise, [*times, 0])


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
