"""Pixel diffusion with a loss on the summed error of neighbouring timesteps."""

from typing import TYPE_CHECKING

from gencore.lazy import export_lazily

if TYPE_CHECKING:
    from seqaware_ddpm.config import Config
    from seqaware_ddpm.objective import sequence_aware_loss
    from seqaware_ddpm.pixels import data_transform, inverse_data_transform
    from seqaware_ddpm.sampler import sample_images
    from seqaware_ddpm.schedule import antithetic_timesteps, beta_schedule, sampling_timesteps
    from seqaware_ddpm.train import train
    from seqaware_ddpm.trained import load
    from seqaware_ddpm.unet import UNet

__version__ = "0.1.0"
__all__ = [
    "Config",
    "UNet",
    "antithetic_timesteps",
    "beta_schedule",
    "data_transform",
    "inverse_data_transform",
    "load",
    "sample_images",
    "sampling_timesteps",
    "sequence_aware_loss",
    "train",
]

export_lazily(
    __name__,
    {
        "config": ["Config"],
        "objective": ["sequence_aware_loss"],
        "pixels": ["data_transform", "inverse_data_transform"],
        "sampler": ["sample_images"],
        "schedule": ["antithetic_timesteps", "beta_schedule", "sampling_timesteps"],
        "train": ["train"],
        "trained": ["load"],
        "unet": ["UNet"],
    },
)
