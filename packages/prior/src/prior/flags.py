"""The arguments of every command but training."""

from dataclasses import field
from typing import Annotated, Literal

import tyro

from gencore.commands import Converting, EvalFlags, Guiding, PrepareFlags, Writing
from gencore.settings import Count, DataReading, DeviceChoice, SampleCount, Side, parse_flags
from prior.data.filters import Filter
from prior.presets import PRESETS


class _UsingModel(DataReading, DeviceChoice, Guiding):
    steps: SampleCount = 60
    """Denoising steps."""
    guidance: float = 3.0
    """Classifier-free guidance: 1 is none, and 0 ignores the text."""
    sampler: Literal["ddpm", "ddim"] = "ddpm"
    """ddpm adds noise at each step; ddim does not."""
    text_encoder: str | None = None
    """The text encoder, for a model that does not record it."""
    image_encoder: str | None = None
    """The image encoder, for a model that does not record it."""
    workers: Count = 0
    """Data loading processes."""


class Sample(Writing, _UsingModel):
    """Turn prompts into image embeddings, and show the real images nearest to them."""

    out: str
    """x.npy for the embeddings, with any picture as x.png; x.png for both; or a folder. x.json
    names their encoder, for mdt-latent-sample --embeddings."""
    prompt: Annotated[tuple[str, ...], tyro.conf.UseAppendAction] = ()
    """A caption; repeat the flag for more. Without any, the sample is unconditional."""
    text_embeddings: str | None = None
    """A .npy file with a text embedding in each row, in place of prompts."""
    negative_prompt: str | None = None
    """What guidance steers away from, in place of no text."""
    num: SampleCount = 1
    """Samples for each prompt; they are adjacent rows of the result."""
    data: str | None = None
    """Images, or a prepared cache, to search. A demo model searches fresh scenes by itself."""
    search: SampleCount = 2000
    """The most images to search, spread over --data."""
    neighbours: Side = 5
    """Nearest images to show for each sample."""


class Evaluate(_UsingModel, EvalFlags):
    """Score a prior on held-out pairs, beside baselines that ignore the caption. Prints JSON."""

    num: SampleCount = 2000
    """The most pairs to use. Retrieval is among these, so it is harder with more."""


class Export(Converting):
    """Write a prior's EMA weights to one file."""

    format: Literal["safetensors", "original"] = "safetensors"
    """safetensors carries the settings; original is the bare state dict of the published files."""


class Prepare(PrepareFlags):
    """Encode captioned images once, into a cache for --data."""

    preset: Literal["demo", "small", "original"] = "small"
    """Whose encoders and filter to use where the flags below are not given."""
    filter: Filter = field(default_factory=Filter)
    text_encoder: str | None = None
    """A transformers name or folder, open_clip:ARCHITECTURE/WEIGHTS, or demo."""
    image_encoder: str | None = None
    """Likewise."""
    image_size: Side | None = None
    """Side of the image encoder's input, if not its own. Smaller is faster."""
    crops: SampleCount = 1
    """Rows for each image: 1 is the central crop, and more are random crops."""
    thumbnail_size: Count = 64
    """Side of the picture kept with each row, to show nearest images; 0 keeps none."""
    seed: Count = 0
    """Decides the random crops."""

    @classmethod
    def in_our_words(cls, argv: list[str]) -> list[str]:
        """The preset's filter goes before the flags, so that any typed rule wins, even None."""
        rules = PRESETS[parse_flags(cls, "prior-prepare", argv).preset].get("filter", {})
        return [*(f"--filter.{name}={bound}" for name, bound in rules.items()), *argv]
