"""Between images and latents: plain pixels, or a diffusers AutoencoderKL."""

import hashlib
import os
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gencore import UserError
from gencore.hub import fetching, require, split_revision
from gencore.processes import without_fp16
from mdt_latent.data.latent_space import LatentSpace

PIXELS = "pixels"
_PIXELS_AT_ONCE = 16 * 256 * 256  # a VAE needs far more memory for an image than the transformer


class Codec:
    """Pixels: the latents are the image in [−1, 1]."""

    name, channels, factor = PIXELS, 3, 1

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
    def __init__(self, name: str, device: torch.device | str) -> None:
        self.name, self._vae = name, _load_vae(name).to(device).eval().requires_grad_(False)
        config = self._vae.config
        self.channels = config.latent_channels
        self.factor = 2 ** (len(config.block_out_channels) - 1)

    def space(self) -> LatentSpace:
        config = self._vae.config
        space = LatentSpace(self.name, config.scaling_factor, config.shift_factor or 0.0)
        # As in diffusers' pipelines, the statistics count only together.
        return space.with_statistics_of(
            config if config.latents_mean and config.latents_std else {}
        )

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name, tensor in sorted(self._vae.state_dict().items()):
            if name.startswith(("encoder.", "quant_conv.")):
                digest.update(tensor.cpu().half().numpy().tobytes())
        return digest.hexdigest()[:16]

    def encode(self, images: Tensor) -> Tensor:
        parts = images.split(max(1, _PIXELS_AT_ONCE // images.shape[2] ** 2))
        with without_fp16(images.device):
            moments = [self._vae.encode(x / 127.5 - 1).latent_dist.parameters for x in parts]
        return torch.cat(moments).float()

    def decode(self, latents: Tensor) -> Tensor:
        parts = latents.split(max(1, _PIXELS_AT_ONCE // (latents.shape[2] * self.factor) ** 2))
        return super().decode(torch.cat([self._vae.decode(z).sample for z in parts]))


def codec_name(name: str) -> str:
    """A folder by its absolute path, so that a model finds it from anywhere."""
    if name.strip().lower() == PIXELS:
        return PIXELS
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else name


def load_codec(name: str, device: torch.device | str, channels: int | None = None) -> Codec:
    name = codec_name(name)
    codec = Codec() if name == PIXELS else Autoencoder(name, device)
    if channels not in (None, codec.channels):
        raise UserError(
            f"The latents have {channels} channels, but those of the codec {name} have "
            f"{codec.channels}. Name the right one with --codec."
        )
    return codec


def _load_vae(name: str) -> Any:
    kind = require("diffusers", "diffusers").AutoencoderKL
    (place, revision), config = split_revision(name), None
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
        if config.get("_class_name") != "AutoencoderKL":
            raise ValueError(f"it is a {config.get('_class_name')}, not an AutoencoderKL")
        vae, report = kind.from_pretrained(
            place, revision=revision, subfolder=subfolder, output_loading_info=True
        )
        if report["missing_keys"]:
            raise ValueError(f"its file lacks weights, such as {min(report['missing_keys'])}")
        if (vae.config.in_channels, vae.config.out_channels) != (3, 3):
            raise ValueError("it is not for RGB images")
        return vae
