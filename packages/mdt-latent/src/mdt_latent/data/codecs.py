"""Between images and latents: plain pixels, or a diffusers AutoencoderKL or VQModel."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gencore import UserError
from gencore.hub import fetching, require, split_revision
from gencore.processes import without_fp16
from gencore.runs import load_weights
from mdt_latent.data.latent_space import LatentSpace

PIXELS, PREFIX = "pixels", "codec."
_KINDS = ("AutoencoderKL", "VQModel")
_PIXELS_AT_ONCE = 16 * 256 * 256  # a VAE needs far more memory for an image than the transformer


class Codec:
    """Pixels: the latents are the image in [−1, 1]."""

    name, channels, factor = PIXELS, 3, 1
    is_own = False
    """Whether it came from a folder, and so is stored with the model."""
    trained_size: int | None = None

    def space(self) -> LatentSpace:
        """How its latents are scaled for the model."""
        return LatentSpace(PIXELS, 1.0)

    @cached_property
    def fingerprint(self) -> str:
        """The same for codecs that encode alike, whatever they are called."""
        return PIXELS

    def encode(self, images: Tensor) -> Tensor:
        """uint8 images as shards store them: as they are, or as unscaled moments."""
        return images

    def decode(self, latents: Tensor) -> Tensor:
        """Unscaled latents as uint8 images, truncated as the original does."""
        return (255 * ((latents.nan_to_num() + 1) / 2).clamp(0, 1)).to(torch.uint8)


class Autoencoder(Codec):
    def __init__(self, name: str, network: Any, *, is_own: bool) -> None:
        self.name, self.is_own = name, is_own
        self.network = network.eval().requires_grad_(False)
        config = network.config
        self.channels = config.get("vq_embed_dim") or config.latent_channels
        self.factor = 2 ** (len(config.block_out_channels) - 1)
        self.trained_size = config.sample_size

    def description(self) -> dict[str, Any]:
        """From which `stored_codec` builds the network again."""
        config = {key: value for key, value in self.network.config.items() if key[0] != "_"}
        return json.loads(json.dumps(config)) | {"_class_name": type(self.network).__name__}

    def space(self) -> LatentSpace:
        config = self.network.config
        space = LatentSpace(self.name, config.scaling_factor, config.shift_factor or 0.0)
        # As in diffusers' pipelines, the statistics count only together.
        return space.with_statistics_of(
            config if config.latents_mean and config.latents_std else {}
        )

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name, tensor in sorted(self.network.state_dict().items()):
            if name.startswith(("encoder.", "quant_conv.")):
                digest.update(tensor.cpu().half().numpy().tobytes())
        return digest.hexdigest()[:16]

    def encode(self, images: Tensor) -> Tensor:
        parts = images.split(max(1, _PIXELS_AT_ONCE // images.shape[2] ** 2))
        with without_fp16(images.device):
            moments = [self._moments(x / 127.5 - 1) for x in parts]
        return torch.cat(moments).float()

    def decode(self, latents: Tensor) -> Tensor:
        parts = latents.split(max(1, _PIXELS_AT_ONCE // (latents.shape[2] * self.factor) ** 2))
        return super().decode(torch.cat([self.network.decode(z).sample for z in parts]))

    def _moments(self, pixels: Tensor) -> Tensor:
        return self.network.encode(pixels).latent_dist.parameters


class VectorQuantized(Autoencoder):
    """As in latent diffusion, latents are those before the quantizer, which decoding applies."""

    def space(self) -> LatentSpace:
        """A VQModel's own scaling factor is seldom set, so the codebook's spread stands for it."""
        deviation, mean = torch.std_mean(self.network.quantize.embedding.weight.cpu().double())
        return LatentSpace(self.name, round(1 / float(deviation), 4), round(float(mean), 4))

    def _moments(self, pixels: Tensor) -> Tensor:
        latents = self.network.encode(pixels).latents
        return torch.cat([latents, torch.full_like(latents, -30)], dim=1)  # without variance


def codec_name(name: str) -> str:
    """A folder by its absolute path, so that a model finds it from anywhere."""
    if name.strip().lower() == PIXELS:
        return PIXELS
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else name


def load_codec(name: str, device: torch.device | str, channels: int | None = None) -> Codec:
    name = codec_name(name)
    codec = Codec()
    if name != PIXELS:
        codec = _wrapped(name, _load_vae(name).to(device), is_own=os.path.isdir(name))
    if channels not in (None, codec.channels):
        raise UserError(
            f"The latents have {channels} channels, but those of the codec {name} have "
            f"{codec.channels}. Name the right one with --codec."
        )
    return codec


def stored_codec(
    description: Mapping[str, Any], tensors: Mapping[str, Tensor], device: torch.device | str
) -> Autoencoder | None:
    """The codec among a model's `tensors`, if they hold one."""
    own = {k.removeprefix(PREFIX): v for k, v in tensors.items() if k.startswith(PREFIX)}
    if not own:
        return None
    config, name = description["codec"], description["space"]["codec"]
    if config["_class_name"] not in _KINDS:
        raise UserError(f"The model's codec is a {config['_class_name']}. Upgrade to use it.")
    with torch.random.fork_rng(devices=[]):
        network = getattr(require("diffusers", "diffusers"), config["_class_name"]).from_config(
            config
        )
    load_weights(network, own, name)
    return _wrapped(name, network.to(device), is_own=True)


def without_codec(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(PREFIX)}


def _wrapped(name: str, network: Any, *, is_own: bool) -> Autoencoder:
    kind = VectorQuantized if hasattr(network, "quantize") else Autoencoder
    return kind(name, network, is_own=is_own)


def _load_vae(name: str) -> Any:
    diffusers = require("diffusers", "diffusers")
    kind = diffusers.AutoencoderKL
    (place, revision), config = split_revision(name), None
    if os.path.isfile(os.path.join(name, "model.safetensors")) or name.endswith(".safetensors"):
        raise UserError(
            f"The codec {name} is no diffusers folder. Write one from a run of vqvae-hpu with "
            "vqvae-hpu-export --format diffusers."
        )
    with fetching(name, "codec"):
        try:
            subfolder, config = None, kind.load_config(place, revision=revision)
        except OSError:
            with suppress(OSError):  # a whole pipeline, such as Stable Diffusion's
                subfolder, config = (
                    "vae",
                    kind.load_config(place, revision=revision, subfolder="vae"),
                )
            if config is None:
                raise
        if config.get("_class_name") not in _KINDS:
            raise ValueError(
                f"it is a {config.get('_class_name')}, not an AutoencoderKL or a VQModel"
            )
        if config.get("lookup_from_codebook"):
            raise ValueError("it is a VQModel that decodes tokens, not latents")
        vae, report = getattr(diffusers, config["_class_name"]).from_pretrained(
            place, revision=revision, subfolder=subfolder, output_loading_info=True
        )
        if report["missing_keys"]:
            raise ValueError(f"its file lacks weights, such as {min(report['missing_keys'])}")
        if (vae.config.in_channels, vae.config.out_channels) != (3, 3):
            raise ValueError("it is not for RGB images")
        return vae
