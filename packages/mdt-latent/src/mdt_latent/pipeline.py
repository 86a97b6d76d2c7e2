"""A trained model: load it from our files or the originals', and generate images from seeds."""

from collections.abc import Sequence
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from gencore import UserError
from gencore.processes import World
from gencore.runs import SavedModel, load_into, read_model, without_commands
from gencore.settings import updated
from mdt_latent.config import Config, EvalConfig
from mdt_latent.data.codecs import Codec, codec_name, load_codec, stored_codec, without_codec
from mdt_latent.data.conditions import CAPTION, EMBEDDING, Condition, Conditioner, encoder_name
from mdt_latent.data.latent_space import LatentSpace
from mdt_latent.method import sampler as heun
from mdt_latent.method.conv_dit import ConvDiT
from mdt_latent.method.dit import DiT
from mdt_latent.original.checkpoints import guess_description, latest_in, read_checkpoint
from mdt_latent.scores.generator import ImageGenerator, Labels, Network, precise_type


class Pipeline(nn.Module):
    """What a loaded network can do beside `forward`: it knows its condition, and makes images."""

    pos_embed: nn.Parameter
    in_channels: int
    num_classes: int
    space = LatentSpace()
    options = EvalConfig()
    condition = Condition()
    _codec: tuple[torch.device, Codec] | None = None
    _conditioner: Conditioner | None = None
    _stored_codec: SavedModel | None = None

    def generate(
        self,
        conditions: Sequence[int | str] | int | str | Tensor = (),
        *,
        num: int = 1,
        steps: int | None = None,
        guidance: float | None = None,
        sampler: str | None = None,
        seed: int = 0,
        negative_prompt: str | None = None,
    ) -> Tensor:
        """uint8 (N, 3, H, W): `num` images for each of the `conditions`.

        They are classes by name or number, prompts, image embeddings (N, width), or images
        (N, 3, H, W) to vary. Without any, `num` images of random classes or unconditional ones.
        What is None is as the model was evaluated.
        """
        if num < 1:
            raise UserError(f"`num` must be 1 or more, not {num}.")
        labels = self.labels([conditions] if isinstance(conditions, int | str) else conditions, num)
        negative = None if negative_prompt is None else self.vectors([negative_prompt])
        world = World(device=self.pos_embed.device, kind=self.pos_embed.device.type)
        options = self.options.changed(num_steps=steps, sampler=sampler)
        generator = ImageGenerator(self.space, self.codec(), options, world, negative)
        seeds = range(seed, seed + (num if labels is None else len(labels)))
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
        cfg_scale = cfg_scale if self.num_classes or self.condition.encoder else None
        if isinstance(classes, int):
            return self.generate(num=classes, guidance=cfg_scale, seed=seed)
        return self.generate(classes, guidance=cfg_scale, seed=seed)

    def labels(self, conditions: Sequence[Any] | Tensor, repeats: int = 1) -> Labels:
        """What the network reads for each condition, `repeats` times in a row."""
        if not len(conditions):
            return None
        if self.condition.encoder:
            return self.vectors(conditions).repeat_interleave(repeats, dim=0)
        named = conditions.tolist() if isinstance(conditions, Tensor) else conditions
        return [self.space.label(name, self.num_classes) for name in named for _ in range(repeats)]

    def vectors(self, conditions: Sequence[str] | Tensor) -> Tensor:
        """(N, width) for prompts, for images, or for embeddings."""
        kind, width = self.condition.kind, self.condition.width
        is_text = not isinstance(conditions, Tensor) and all(isinstance(c, str) for c in conditions)
        if kind == CAPTION and is_text:
            return self.conditioner().of_captions(cast(Sequence[str], conditions))
        if not (isinstance(conditions, Tensor) and width):
            takes = {CAPTION: "prompts", EMBEDDING: "images or their embeddings"}
            raise UserError(
                f"This model's condition is {kind}, so it takes {takes.get(kind, 'no prompts')}."
            )
        if conditions.ndim == 4 and kind == EMBEDDING:
            return self.conditioner().of_images(conditions)
        if conditions.shape[1:] != (width,):
            raise UserError(
                f"The model reads embeddings of width {width} from {self.condition.encoder}, but "
                f"these have shape {tuple(conditions.shape)}."
            )
        return self.conditioner().of_embeddings(conditions.to(self.pos_embed.device))

    def conditioner(self) -> Conditioner:
        if self._conditioner is None or self._conditioner.device != self.pos_embed.device:
            self._conditioner = Conditioner(self.condition, self.pos_embed.device)
        return self._conditioner

    def codec(self) -> Codec:
        """Loaded on first use."""
        device = self.pos_embed.device
        if self.space.codec is None:
            raise UserError("This model does not record its codec. Name it with --codec.")
        if self._codec is None or self._codec[0] != device:
            stored = self._stored_codec
            own = stored and stored_codec(stored.description, stored.tensors, device)
            self._codec = device, own or load_codec(self.space.codec, device, self.in_channels)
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
    encoder: str | None = None,
) -> TrainedDiT | TrainedConvDiT:
    """The averaged weights of a run, an export, a Hub repository, or a file of TREAD or MaskDiT.

    The first four keywords supply what those files do not record, where it is not the usual.
    `encoder` is where the condition's encoder is, if it has moved.
    """
    saved = read(model, codec, num_heads, decoder_num_heads, sigma_data, ema_width, encoder)
    return build(saved, model, device)


def read(
    model: str | Path,
    codec: str | None = None,
    num_heads: int | None = None,
    decoder_num_heads: int | None = None,
    sigma_data: float | None = None,
    ema_width: float | None = None,
    encoder: str | None = None,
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
    description = saved.description | {"space": space, "images": images}
    if encoder:
        if not description.get("condition", {}).get("encoder"):
            raise UserError(f"The condition of {model} has no encoder. Leave that out.")
        description["condition"] = description["condition"] | {"encoder": encoder_name(encoder)}
    tensors = without_codec(saved.tensors) if codec else saved.tensors
    return replace(saved, description=description, tensors=tensors)


def build(
    saved: SavedModel, origin: str | Path, device: str | torch.device
) -> TrainedDiT | TrainedConvDiT:
    kind: Any = (
        TrainedConvDiT if saved.description.get("architecture") == "conv_dit" else TrainedDiT
    )
    weights = without_codec(saved.tensors)
    model = load_into(lambda: kind(**saved.description["sizes"]), weights, origin, device)
    model._stored_codec = replace(
        saved, tensors={k: v for k, v in saved.tensors.items() if k not in weights}
    )
    model.condition = Condition.recorded_in(saved.description)
    model.space = LatentSpace(**saved.description["space"])
    original = Config.PRESETS["original"]["eval"]
    model.options = updated(EvalConfig(), saved.config.get("eval", original))
    return model


@wraps(heun.heun_sample)
def heun_sample(model: Any, noise: Tensor, labels: Tensor | None, **options: Any) -> Tensor:
    options.setdefault("dtype", precise_type(noise.device))
    return heun.heun_sample(model, noise, labels, **options)
