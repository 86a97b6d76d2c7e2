"""VAR's multi-scale image tokenizer, trained with perceptual and adversarial losses."""

from typing import TYPE_CHECKING

from gencore.lazy import export_lazily

if TYPE_CHECKING:
    from vqvae_hpu.config import Config
    from vqvae_hpu.discriminator import PatchDiscriminator
    from vqvae_hpu.masks import instance_colors
    from vqvae_hpu.model import VQVAE
    from vqvae_hpu.objective import VQGAN
    from vqvae_hpu.quantizer import MultiScaleQuantizer
    from vqvae_hpu.schedule import lr_factor
    from vqvae_hpu.train import train
    from vqvae_hpu.trained import load
    from vqvae_hpu.transforms import prepare_pair

__version__ = "0.1.0"
__all__ = [
    "VQGAN",
    "VQVAE",
    "Config",
    "MultiScaleQuantizer",
    "PatchDiscriminator",
    "instance_colors",
    "load",
    "lr_factor",
    "prepare_pair",
    "train",
]

export_lazily(
    __name__,
    {
        "config": ["Config"],
        "discriminator": ["PatchDiscriminator"],
        "masks": ["instance_colors"],
        "model": ["VQVAE"],
        "objective": ["VQGAN"],
        "quantizer": ["MultiScaleQuantizer"],
        "schedule": ["lr_factor"],
        "train": ["train"],
        "trained": ["load"],
        "transforms": ["prepare_pair"],
    },
)
