"""A trained model: load it from our files or the originals', and generate images from seeds."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, wraps
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from gencore import UserError
from gencore.processes import World
from gencore.runs import SavedModel, load_into, read_model, without_commands
from gencore.sampling import ipndm_sample
from gencore.settings import updated
from mdt_latent.compat.checkpoints import guess_description, latest_in, read_checkpoint
from mdt_latent.config import Config, EvalConfig
from mdt_latent.data.codecs import Codec, codec_name, load_codec
from mdt_latent.data.latent_space import LatentSpace
from mdt_latent.method import sampler as heun
from mdt_latent.method.conv_dit import ConvDiT
from mdt_latent.method.dit import DiT
from mdt_latent.method.flow import guided_denoise
from mdt_latent.method.objective import denoise

Network = DiT | ConvDiT


class Pipeline(nn.Module):
    """What a loaded network can do beside `forward`: it knows its classes, and makes images."""

    pos_embed: nn.Parameter
    in_channels: int
    num_classes: int
    space = LatentSpace()
    options = EvalConfig()
    _codec: tuple[torch.device, Codec] | None = None

    def generate(
        self,
        classes: Sequence[int | str] | int | str = (),
        *,
        num: int = 1,
        steps: int | None = None,
        guidance: float | None = None,
        sampler: str | None = None,
        seed: int = 0,
    ) -> Tensor:
        """uint8 (N, 3, H, W): `num` images for each class, given by name or number.

        Without classes, `num` images of random ones. What is None is as the model was evaluated.
        """
        named = [classes] if isinstance(classes, int | str) else classes
        labels = [self.space.label(name, self.num_classes) for name in named for _ in range(num)]
        if num < 1:
            raise UserError(f"`num` must be 1 or more, not {num}.")
        world = World(device=self.pos_embed.device, kind=self.pos_embed.device.type)
        options = self.options.changed(num_steps=steps, sampler=sampler)
        generator = ImageGenerator(self.space, self.codec(), options, world)
        seeds = range(seed, seed + (len(labels) or num))
        return torch.cat(
            [
                batch.images
                for batch in generator.batches(cast(Network, self), seeds, labels, guidance)
            ]
        )

    def sample(
        self, classes: Sequence[int | str] | int, *, cfg_scale: float | None = None, seed: int = 0
    ) -> Tensor:
        """One image for each class in a list, or that many of random classes."""
        cfg_scale = cfg_scale if self.num_classes else None
        if isinstance(classes, int):
            return self.generate(num=classes, guidance=cfg_scale, seed=seed)
        return self.generate(classes, guidance=cfg_scale, seed=seed)

    def codec(self) -> Codec:
        """Loaded on first use."""
        device = self.pos_embed.device
        if self.space.codec is None:
            raise UserError("This model does not record its codec. Name it with --codec.")
        if self._codec is None or self._codec[0] != device:
            self._codec = device, load_codec(self.space.codec, device, self.in_channels)
        return self._codec[1]


class TrainedDiT(DiT, Pipeline):
    pass


class TrainedConvDiT(ConvDiT, Pipeline):
    pass


def load(
    model: str | Path,
    device: str | torch.device = "cpu",
    *,
    codec: str | None = None,
    num_heads: int | None = None,
    decoder_num_heads: int | None = None,
    sigma_data: float | None = None,
    ema_width: float | None = None,
) -> TrainedDiT | TrainedConvDiT:
    """The averaged weights of a run, an export, a Hub repository, or a file of TREAD or MaskDiT.

    The first four keywords supply what those files do not record, where it is not the usual.
    """
    saved = read(model, codec, num_heads, decoder_num_heads, sigma_data, ema_width)
    return build(saved, model, device)


def read(
    model: str | Path,
    codec: str | None = None,
    num_heads: int | None = None,
    decoder_num_heads: int | None = None,
    sigma_data: float | None = None,
    ema_width: float | None = None,
) -> SavedModel:
    saved = read_model(model, Config.PACKAGE, ema_width)
    if saved is None:
        found = read_checkpoint(latest_in(model))
        description = found.description or guess_description(
            found, model, num_heads, decoder_num_heads
        )
        saved = SavedModel(Config.PACKAGE, found.average, description, step=found.updates)
    for key, heads in {"num_heads": num_heads, "decoder_num_heads": decoder_num_heads}.items():
        if heads and heads != (own := saved.description["sizes"].get(key, heads)):
            raise UserError(f"{model} records {own} as its `{key}`, not {heads}. Leave that out.")
    named = {"codec": codec and codec_name(codec), "sigma_data": sigma_data}
    space = saved.description["space"] | {key: value for key, value in named.items() if value}
    images = without_commands(saved.description["images"])
    return replace(saved, description=saved.description | {"space": space, "images": images})


def build(
    saved: SavedModel, origin: str | Path, device: str | torch.device
) -> TrainedDiT | TrainedConvDiT:
    kind: Any = (
        TrainedConvDiT if saved.description.get("architecture") == "conv_dit" else TrainedDiT
    )
    model = load_into(lambda: kind(**saved.description["sizes"]), saved.tensors, origin, device)
    model.space = LatentSpace(**saved.description["space"])
    original = Config.PRESETS["original"]["eval"]
    model.options = updated(EvalConfig(), saved.config.get("eval", original))
    return model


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

    def batches(
        self,
        model: Network,
        seeds: Sequence[int],
        labels: Sequence[int] | None,
        cfg_scale: float | None,
    ) -> Iterator[Generated]:
        """Without `labels`, each seed draws its class. Without a scale, the options' last."""
        if cfg_scale is None:
            cfg_scale = self.options.scales()[-1]
        elif not math.isfinite(cfg_scale):
            raise UserError("--guidance must be a finite number.")
        elif cfg_scale != 1 and not model.num_classes:
            raise UserError("This model has no classes to guide by. Leave out --guidance.")
        size = self.options.batch_size
        for start in range(0, len(seeds), size):
            part = slice(start, start + size)
            yield self._batch(model, seeds[part], labels and labels[part], cfg_scale)

    def _batch(
        self, model: Network, seeds: Sequence[int], asked: Sequence[int] | None, cfg_scale: float
    ) -> Generated:
        options, device = self.options, self.world.device
        noise, labels, churn_noise = self._draw(model, seeds)
        if asked and model.num_classes:
            labels = torch.tensor(asked)
        denoiser = self._denoiser(model, None if labels is None else labels.to(device), cfg_scale)
        ends = self.space.sigma_min, self.space.sigma_max
        sigmas = heun.sigma_schedule(options.num_steps, *ends).tolist()
        x = noise.to(device, _precise_type(device)) * sigmas[0]
        with self.world.autocast():
            if options.sampler == "ipndm":
                latents = ipndm_sample(denoiser, x, sigmas).float()
            else:
                latents = heun.heun_solve(denoiser, x, sigmas, options.churn, churn_noise).float()
        if self.codec is None:
            images = Codec().decode(latents[:, torch.arange(3) % model.in_channels] / 2)
        else:
            images = self.codec.decode(self.space.to_codec(latents))
        return Generated(
            seeds, None if labels is None else labels.cpu(), latents.cpu(), images.cpu()
        )

    def _denoiser(
        self, model: Network, labels: Tensor | None, cfg_scale: float
    ) -> Callable[[Tensor, float], Tensor]:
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


def _precise_type(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type in ("mps", "hpu") else torch.float64


@wraps(heun.heun_sample)
def heun_sample(model: Any, noise: Tensor, labels: Tensor | None, **options: Any) -> Tensor:
    options.setdefault("dtype", _precise_type(noise.device))
    return heun.heun_sample(model, noise, labels, **options)
