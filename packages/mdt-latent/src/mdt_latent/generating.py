"""Images from seeds. Each has its own generator, so batches and ranks do not change it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gencore.processes import World
from mdt_latent.codecs import Codec
from mdt_latent.eval_config import EvalConfig
from mdt_latent.model import DiT
from mdt_latent.sampler import heun_sample
from mdt_latent.space import Space


class Generated(NamedTuple):
    """A batch, on the CPU."""

    seeds: Sequence[int]
    labels: Tensor | None
    latents: Tensor
    images: Tensor


@dataclass(frozen=True)
class Generator:
    """Without a codec, the images show the first channels of the latents."""

    space: Space
    codec: Codec | None
    options: EvalConfig
    world: World

    def batches(
        self,
        model: DiT,
        seeds: Sequence[int],
        labels: Sequence[int] | None,
        cfg_scale: float | None,
    ) -> Iterator[Generated]:
        """Without `labels`, each seed draws its class. Without a scale, the options' last."""
        cfg_scale = self.options.scales()[-1] if cfg_scale is None else cfg_scale
        size = self.options.batch_size
        for start in range(0, len(seeds), size):
            part = slice(start, start + size)
            yield self._batch(model, seeds[part], labels and labels[part], cfg_scale)

    def _batch(
        self, model: DiT, seeds: Sequence[int], asked: Sequence[int] | None, cfg_scale: float
    ) -> Generated:
        space, options, device = self.space, self.options, self.world.device
        noise, labels, churn_noise = self._draw(model, seeds)
        if asked and model.num_classes:
            labels = torch.tensor(asked)
        with self.world.autocast():
            latents = heun_sample(
                model,
                noise.to(device),
                None if labels is None else labels.to(device),
                num_steps=options.num_steps,
                cfg_scale=cfg_scale,
                churn=options.churn,
                churn_noise=churn_noise,
                sigma_data=space.sigma_data,
                sigma_min=space.sigma_min,
                sigma_max=space.sigma_max,
            )
        if self.codec is None:
            images = Codec().decode(latents[:, torch.arange(3) % model.in_channels] / 2)
        else:
            images = self.codec.decode(space.to_codec(latents))
        return Generated(
            seeds, None if labels is None else labels.cpu(), latents.cpu(), images.cpu()
        )

    def _draw(
        self, model: DiT, seeds: Sequence[int]
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """In the original's order: the noise, a class, then the churn noise of each step."""
        device = self.world.device if self.world.kind == "cuda" else torch.device("cpu")
        dice = [torch.Generator(device).manual_seed(seed % 2**32) for seed in seeds]
        shape = model.in_channels, model.input_size, model.input_size

        def normal(dtype: torch.dtype) -> Tensor:
            rows = [torch.randn(shape, generator=g, dtype=dtype, device=device) for g in dice]
            return torch.stack(rows)

        noise, labels, churn_noise = normal(torch.float32), None, None
        if model.num_classes:
            count = len(self.space.classes) or model.num_classes  # spare rows were never trained
            labels = torch.cat(
                [torch.randint(count, (1,), generator=g, device=device) for g in dice]
            )
        if self.options.churn:
            churn_noise = torch.stack(
                [normal(torch.float64) for _ in range(self.options.num_steps)]
            )
        return noise, labels, churn_noise
