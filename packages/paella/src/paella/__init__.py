"""Paella: text to image by denoising a grid of tokens."""

from typing import TYPE_CHECKING

from gencore.lazy import export_lazily

if TYPE_CHECKING:
    from paella.config import Config
    from paella.objective import add_noise, denoising_loss, gamma, one_cycle
    from paella.sampler import sample_tokens, typical_filter
    from paella.text import encode_clip_text
    from paella.train import train
    from paella.trained import load
    from paella.unet import DenoiseUNet
    from paella.vqgan import GumbelVQGAN

__version__ = "0.1.0"
__all__ = [
    "Config",
    "DenoiseUNet",
    "GumbelVQGAN",
    "add_noise",
    "denoising_loss",
    "encode_clip_text",
    "gamma",
    "load",
    "one_cycle",
    "sample_tokens",
    "train",
    "typical_filter",
]

export_lazily(
    __name__,
    {
        "config": ["Config"],
        "objective": ["add_noise", "denoising_loss", "gamma", "one_cycle"],
        "sampler": ["sample_tokens", "typical_filter"],
        "text": ["encode_clip_text"],
        "train": ["train"],
        "trained": ["load"],
        "unet": ["DenoiseUNet"],
        "vqgan": ["GumbelVQGAN"],
    },
)
