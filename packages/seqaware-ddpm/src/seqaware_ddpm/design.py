"""The settings that are stored with a model: all that sampling needs beside the weights."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from gencore import UserError
from gencore.settings import Fraction, NonNegative, PositiveCount
from seqaware_ddpm.checks import check_architecture, check_transform


@dataclass(frozen=True)
class Architecture:
    """The UNet."""

    image_size: PositiveCount = 16
    """Side of the images. Each level but the last halves it."""
    channels: Literal[1, 3] = 3
    """3 for colour, 1 for grey."""
    ch: PositiveCount = 16
    """Base width."""
    ch_mult: tuple[PositiveCount, ...] = (1, 2, 2)
    """Each level's width, as a multiple of the base."""
    num_res_blocks: PositiveCount = 1
    """Residual blocks in a level on the way down; the way up has one more."""
    attn_resolutions: tuple[PositiveCount, ...] = ()
    """Sides at which a level has attention. The middle always has."""
    dropout: Fraction = 0.0
    """Dropout inside residual blocks."""
    resamp_with_conv: bool = True
    """Change resolution with convolutions, not by pooling and repeating alone."""
    num_groups: PositiveCount = 4
    """Groups of each norm. A block with one channel in a group cannot see the time."""


@dataclass(frozen=True)
class Diffusion:
    """The noise schedule."""

    beta_schedule: Literal["linear", "quad", "const", "jsd", "sigmoid"] = "linear"
    """How β runs from --diffusion.beta-start to --diffusion.beta-end."""
    beta_start: Fraction = 0.2
    """The first β; const and jsd ignore it."""
    beta_end: Fraction = 0.26
    """The last β; jsd ignores it."""
    num_diffusion_timesteps: PositiveCount = 12
    """T, the number of timesteps."""
    trained_betas: tuple[Fraction, ...] | None = None
    """All T values of β, in place of a named schedule, as some diffusers models have them."""
    prediction_type: Literal["epsilon", "sample", "v_prediction"] = "sample"
    """What the UNet puts out: the noise, as in the original, the clean image, or v. The loss is
    always on the noise that follows from it."""


@dataclass(frozen=True)
class Pixels:
    """What the model sees of an image in [0, 1]."""

    rescaled: bool = True
    """Map to [-1, 1]."""
    logit_transform: bool = False
    """Take logits instead; needs --pixels.no-rescaled."""
    uniform_dequantization: bool = False
    """In training, spread each of the 256 levels over its bin."""
    gaussian_dequantization: bool = False
    """In training, add normal noise with a deviation of 0.01."""


@dataclass(frozen=True)
class Sampling:
    """The sampler for pictures and scores, and the default of the other commands."""

    sample_type: Literal["generalized", "ddpm_noisy", "renoise"] = "renoise"
    """generalized is DDIM and ddpm_noisy is DDPM's sampler. renoise puts all new noise on each
    estimate of the image, which gives cleaner and less varied samples."""
    skip_type: Literal["uniform", "quad"] = "uniform"
    """How the steps are spread over the timesteps."""
    timesteps: PositiveCount = 48
    """Denoising steps; fewer if the schedule has fewer, except for renoise."""
    eta: NonNegative = 0.0
    """Noise added by DDIM's steps: 0 is none, 1 is as in DDPM."""
    batch_size: PositiveCount = 64
    """Images sampled at once on each device."""


@dataclass(frozen=True)
class Design:
    model: Architecture = field(default_factory=Architecture)
    diffusion: Diffusion = field(default_factory=Diffusion)
    pixels: Pixels = field(default_factory=Pixels)
    sampling: Sampling = field(default_factory=Sampling)

    def check(self) -> None:
        model, diffusion = self.model, self.diffusion
        check_architecture(model.image_size, model.ch, model.ch_mult, model.num_groups)
        check_transform(self.pixels.rescaled, self.pixels.logit_transform)
        given = diffusion.trained_betas
        if given is not None and len(given) != diffusion.num_diffusion_timesteps:
            raise UserError(
                f"`diffusion.trained_betas` has {len(given)} values. Give one for each of the "
                f"{diffusion.num_diffusion_timesteps} `diffusion.num_diffusion_timesteps`."
            )

    def sampler(self, **changes: Any) -> Sampling:
        """`sampling` with `changes`. Stored steps are cut to what the schedule offers."""
        if "eta" in changes:
            changes = {"sample_type": "generalized", **changes}
        sampling = replace(self.sampling, **changes)
        if "timesteps" in changes or sampling.sample_type == "renoise":
            return sampling
        # jsd's last time has no signal.
        most = self.diffusion.num_diffusion_timesteps - (self.diffusion.beta_schedule == "jsd")
        return replace(sampling, timesteps=min(sampling.timesteps, most))
