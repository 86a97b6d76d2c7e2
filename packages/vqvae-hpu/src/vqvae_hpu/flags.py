"""The arguments of every command but training."""

from dataclasses import field
from typing import Literal

from gencore.commands import (
    Converting,
    EvalFlags,
    FeatureChoice,
    ModelChoice,
    PrepareFlags,
    Writing,
)
from gencore.settings import Count, DataReading, DeviceChoice, MachineConfig, SampleCount, Side
from vqvae_hpu.config import DatasetName


class _UsingModel(ModelChoice):
    image_size: Side | None = None
    """Use the model at another resolution, with scales chosen for it."""
    v_patch_nums: tuple[Side, ...] | None = None
    """The scales, for a checkpoint that does not record them, or to use others."""


class UsingData(DataReading, _UsingModel):
    data: str | None = None
    """The images. By default the held-out split of the training data, or fresh demo scenes."""
    dataset_name: DatasetName = "auto"
    """The layout of images and masks. auto tells from the files; imagenet is any plain source."""
    annotations: str | None = None
    """A file of instances in COCO's format, for the folder of images in --data."""
    batch_size: SampleCount = 8
    """Images that a device takes at once."""


class Reconstruct(Writing, DeviceChoice, UsingData):
    """Draw images beside their reconstructions, from the coarsest scale to the finest."""

    out: str
    """The picture to write, such as x.png, or a folder for it."""
    data: str | None = None
    """One image file, or data. By default the training data's held-out split, or demo scenes."""
    num: SampleCount = 8
    """Number of images, one in each row."""
    seed: Count = 0
    """Decides which images."""
    whole: bool = False
    """Keep each image whole, at its own size, by coding it in tiles. Otherwise it is cropped."""


class Evaluate(MachineConfig, FeatureChoice, UsingData, EvalFlags):
    """Score a tokenizer's reconstructions of held-out images. Prints JSON."""

    num: SampleCount = 1000
    """The most images to use, spread over the data."""
    perceptual_net: str | None = None
    """vgg (LPIPS), vgg:PATH, a timm model, or none. Unset: vgg if it can be had; demo: none."""
    features: str | None = None
    """For the reconstruction FID: inception, inception:PATH, dinov2, another image encoder, or
    none. Unset: inception if it can be had; for the demo its own features."""


class Export(_UsingModel, Converting):
    """Write a tokenizer's weights to one file, or to a folder for diffusers."""

    format: Literal["safetensors", "original", "var", "diffusers"] = "safetensors"
    """safetensors carries the settings and the discriminator. original is the bare state dict of
    the published file. var is the same, but refuses a model that VAR's class cannot hold.
    diffusers is a VQModel, which paella and mdt-latent take, for a model of one scale; or an
    AutoencoderKL, which mdt-latent takes, for a model trained with --continuous."""


class Prepare(UsingData, PrepareFlags):
    """Write the tokens of a dataset into a cache. Run it again to go on after a stop."""

    data: str = field()
    """Path or address of the images. Of several splits, train is read."""
