"""A class-conditional diffusion transformer on latents, trained plain, masked or routed."""

from typing import TYPE_CHECKING

from gencore.lazy import export_lazily

if TYPE_CHECKING:
    from mdt_latent.config import Config
    from mdt_latent.model import DiT
    from mdt_latent.objective import denoise, edm_loss, sample_latents, training_sigmas
    from mdt_latent.sampler import heun_sample, sigma_schedule
    from mdt_latent.scores import frechet_distance
    from mdt_latent.tokens import choose_tokens
    from mdt_latent.train import train
    from mdt_latent.trained import load

__version__ = "0.1.0"
__all__ = [
    "Config",
    "DiT",
    "choose_tokens",
    "denoise",
    "edm_loss",
    "frechet_distance",
    "heun_sample",
    "load",
    "sample_latents",
    "sigma_schedule",
    "train",
    "training_sigmas",
]

export_lazily(
    __name__,
    {
        "config": ["Config"],
        "scores": ["frechet_distance"],
        "model": ["DiT"],
        "objective": ["denoise", "edm_loss", "sample_latents", "training_sigmas"],
        "sampler": ["heun_sample", "sigma_schedule"],
        "tokens": ["choose_tokens"],
        "train": ["train"],
        "trained": ["load"],
    },
)
