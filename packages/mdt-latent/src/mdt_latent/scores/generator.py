"""From seeds and conditions to images, for previews, scores and the sampling command alike."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gencore import UserError
from gencore.editing import Edit
from gencore.processes import World
from gencore.sampling import ipndm_sample
from mdt_latent.config import EvalConfig
from mdt_latent.data.codecs import Codec
from mdt_latent.data.latent_space import LatentSpace
from mdt_latent.method import sampler as heun
from mdt_latent.method.conv_dit import ConvDiT
from mdt_latent.method.dit import DiT
from mdt_latent.method.flow import guided_denoise
from mdt_latent.method.objective import denoise

Network = DiT | ConvDiT
Denoiser = Callable[[Tensor, float], Tensor]
Labels = Sequence[int] | Tensor | None
"""For each image a class, or a row of a condition's vectors."""


class Generated(NamedTuple):
    """A batch, on the CPU."""

    seeds: Sequence[int]
    labels: Tensor | None
    latents: Tensor
    images: Tensor


@dataclass(frozen=True)
class ImageGenerator:
    """Each image has its own random generator, so batches and ranks do not change it.

    Without a codec, the images show the first channels of the latents.
    """

    space: LatentSpace
    codec: Codec | None
    options: EvalConfig
    world: World
    negative: Tensor | None = None
    """The vector (1, width) that guidance steers away from, in place of no condition."""
    edit: Edit | None = None

    def batches(
        self,
        model: Network,
        seeds: Sequence[int],
        labels: Labels,
        cfg_scale: float | None,
    ) -> Iterator[Generated]:
        """Without `labels`, each seed draws its class. Without a scale, the options' last."""
        if cfg_scale is None:
            cfg_scale = self.options.scales()[-1]
        elif not math.isfinite(cfg_scale):
            raise UserError("--guidance must be a finite number.")
        elif cfg_scale != 1 and not (model.num_classes or model.condition_width):
            raise UserError("This model has no classes to guide by. Leave out --guidance.")
        size = self.options.batch_size
        for start in range(0, len(seeds), size):
            part = slice(start, start + size)
            yield self._batch(
                model, seeds[part], None if labels is None else labels[part], cfg_scale
            )

    def _batch(
        self, model: Network, seeds: Sequence[int], asked: Labels, cfg_scale: float
    ) -> Generated:
        options, device = self.options, self.world.device
        noise, labels, churn_noise = self._draw(model, seeds)
        if asked is not None and len(asked) and model.num_classes:
            labels = torch.tensor(asked)
        given = asked if isinstance(asked, Tensor) else labels
        denoiser = self._denoiser(model, None if given is None else given.to(device), cfg_scale)
        ends = self.space.sigma_min, self.space.sigma_max
        sigmas = heun.sigma_schedule(options.num_steps, *ends).tolist()
        first = self.edit.skipped_steps(options.num_steps) if self.edit else 0
        sigmas, churn = sigmas[first:], options.churn * (1 - first / options.num_steps)
        churn_noise = None if churn_noise is None else churn_noise[first:]
        x = noise.to(device, precise_type(device)) * sigmas[0]
        if self.edit:
            x, denoiser = self._editing(self.edit, model, x, denoiser, from_scratch=not first)
        with self.world.autocast():
            if options.sampler == "ipndm":
                latents = ipndm_sample(denoiser, x, sigmas).float()
            else:
                latents = heun.heun_solve(denoiser, x, sigmas, churn, churn_noise).float()
        if self.codec is None:
            images = Codec().decode(latents[:, torch.arange(3) % model.in_channels] / 2)
        else:
            images = self.codec.decode(self.space.to_codec(latents))
        return Generated(
            seeds, None if labels is None else labels.cpu(), latents.cpu(), images.cpu()
        )

    def _editing(
        self, edit: Edit, model: Network, noise: Tensor, denoiser: Denoiser, *, from_scratch: bool
    ) -> tuple[Tensor, Denoiser]:
        """The sampler's start, and a denoiser that knows the latents outside the mask."""
        assert self.codec is not None
        side = model.input_size
        pixels = edit.pixels(side * self.codec.factor, side * self.codec.factor).to(noise.device)
        known = self.space.to_model(self.codec.encode(pixels), model.in_channels, draw=False)
        free = edit.region(side, side).to(noise.device)
        start = noise + (known * ~free if from_scratch else known)
        return start, lambda x, sigma: torch.where(free, denoiser(x, sigma), known)

    def _denoiser(self, model: Network, labels: Tensor | None, cfg_scale: float) -> Denoiser:
        guided: Callable[..., Tensor] = denoise
        if isinstance(model, ConvDiT):
            guided = partial(guided_denoise, internal_scale=self.options.internal_guidance)
        elif self.options.internal_guidance != 1:
            raise UserError("Only the preset modern's network has internal guidance. Leave it out.")

        def denoiser(x: Tensor, sigma: float) -> Tensor:
            level = torch.full((len(x),), sigma, device=x.device)
            return guided(
                model,
                x.float(),
                level,
                labels,
                cfg_scale=cfg_scale,
                sigma_data=self.space.sigma_data,
                negative=None if self.negative is None else self.negative.expand(len(x), -1),
            )

        return denoiser

    def _draw(
        self, model: Network, seeds: Sequence[int]
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """In the original's order: the noise, a class, then the churn noise of each step."""
        device = self.world.device if self.world.kind == "cuda" else torch.device("cpu")
        generators = [torch.Generator(device).manual_seed(seed % 2**32) for seed in seeds]
        shape = model.in_channels, model.input_size, model.input_size

        def normal(dtype: torch.dtype) -> Tensor:
            rows = [torch.randn(shape, generator=g, dtype=dtype, device=device) for g in generators]
            return torch.stack(rows)

        noise, labels, churn_noise = normal(torch.float32), None, None
        if model.num_classes:
            count = len(self.space.classes) or model.num_classes  # spare rows were never trained
            labels = torch.cat(
                [torch.randint(count, (1,), generator=g, device=device) for g in generators]
            )
        if self.options.churn:
            churn_noise = torch.stack(
                [normal(torch.float64) for _ in range(self.options.num_steps)]
            )
        return noise, labels, churn_noise


def precise_type(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type in ("mps", "hpu") else torch.float64
