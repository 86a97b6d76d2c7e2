"""The arguments of every command but training."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import tyro

from gencore.data import DataOptions
from gencore.settings import Count, MachineConfig, ModelChoice, NonNegative, Positive, PositiveCount


@dataclass(frozen=True, kw_only=True)
class _UsingModel(ModelChoice):
    codec: str | None = None
    """pixels, or the name or folder of a diffusers AutoencoderKL, in place of the model's own."""
    num_heads: PositiveCount | None = None
    """Attention heads, for an original checkpoint whose width is not one of DiT's sizes."""
    decoder_num_heads: PositiveCount | None = None
    """Likewise, for a decoder that is not 512 wide."""
    sigma_data: Positive | None = None
    """For an original checkpoint that was not trained with 0.5."""

    def choices(self) -> dict[str, Any]:
        """The keywords of `load`."""
        names = ("codec", "num_heads", "decoder_num_heads", "sigma_data", "ema_width")
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True, kw_only=True)
class _Sampling(_UsingModel):
    num_steps: PositiveCount | None = None
    """Steps of the Heun sampler. Unset: as in the run's evaluations, or 40."""
    churn: NonNegative | None = None
    """EDM's S_churn: how much fresh noise the sampler adds. Unset: likewise, or 0."""
    batch_size: PositiveCount | None = None
    """Images generated at once on each device. Unset: likewise, or 100."""


@dataclass(frozen=True, kw_only=True)
class Sample(_Sampling):
    """Generate images."""

    out: str
    """x.png for one grid, x.npy for the latents undecoded, or a folder for a file per image."""
    classes: Annotated[
        tuple[str, ...], tyro.conf.UseAppendAction, tyro.conf.arg(aliases=["--class"])
    ] = ()
    """A class, by number or name; repeat the flag for more. Without any, random ones."""
    num: PositiveCount = 16
    """Images for each class, or in all if none is named."""
    cfg_scale: float | None = None
    """Classifier-free guidance: 1 is none, and 0 ignores the class. Unset: the last of the run's
    cfg_scales, or 1."""
    seed: Count = 0
    """The first image's seed. The next has the next, and so on."""
    device: Literal["auto", "cpu", "cuda", "mps", "hpu"] = "auto"
    """The kind of device; auto takes the best one present."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "fp32"
    """Precision of the transformer; the sampler's state and the codec keep theirs."""


@dataclass(frozen=True, kw_only=True)
class Evaluate(_Sampling, MachineConfig):
    """Measure the distance to real images for each guidance scale. Prints JSON.

    What is left unset is as in the run's own evaluations, or else as in the original's.
    """

    data: str | None = None
    """Real images, or an .npz file with their mu and sigma. Unset: the training images."""
    source: DataOptions = field(default_factory=DataOptions)
    """How --data is read."""
    cfg_scales: tuple[float | None, ...] = ()
    """Guidance scales, each with its own scores. 1 is unguided."""
    num_samples: PositiveCount | None = None
    """Images to generate for each scale."""
    seeds: str | None = None
    """One for each image, such as 1,2,5-10. The first --num-samples are used."""
    class_idx: Count | None = None
    """Generate this class only, not random ones."""
    reference_count: PositiveCount | None = None
    """The most real images to use."""
    features: str | None = None
    """inception, inception:PATH, dinov2, or another image encoder."""
    feature_size: PositiveCount | None = None
    """Side of that encoder's input, if not its own. Smaller is faster."""
    probe: bool = False
    """Also report how often a linear classifier, fitted to the real images' features, sees in a
    sample the class that was asked for."""
    out: str | None = None
    """A new folder for a grid and the images of each scale."""


@dataclass(frozen=True, kw_only=True)
class Export(_UsingModel):
    """Write a model's averaged weights to one file."""

    out: str
    """The file to write, with its model card beside it; or a folder, as in my-model/, for
    model.safetensors and README.md."""
    format: Literal["safetensors", "original", "maskdit"] = "safetensors"
    """original is TREAD's checkpoint, or MaskDiT's for a model with a decoder."""


@dataclass(frozen=True, kw_only=True)
class Prepare(MachineConfig):
    """Encode labelled images once, into shards for --data. Run it again to go on after a stop."""

    data: str
    """Path or address of the images."""
    out: str
    """The shards' folder."""
    preset: Literal["demo", "small", "original"] = "small"
    """Whose codec and image size to use where the flags below are not given."""
    source: DataOptions = field(default_factory=DataOptions)
    """How the data is read."""
    codec: str | None = None
    """pixels, or the name or folder of a diffusers AutoencoderKL."""
    image_size: PositiveCount | None = None
    """Images are scaled and cropped to this side."""
    num_classes: Count | None = None
    """Labels run from 0 to below this; 0 ignores them. Unset: as the data has them."""
    batch_size: PositiveCount = 32
    """Images encoded at once on each device."""
