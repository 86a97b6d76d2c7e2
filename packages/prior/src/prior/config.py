"""The settings of training."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from gencore import UserError
from gencore.settings import (
    BelowOne,
    Count,
    Depth,
    Fraction,
    NonNegative,
    Positive,
    Side,
    TrainingConfig,
    Width,
    other_names,
)
from prior import presets
from prior.data.filters import Filter
from prior.original import settings as original


@dataclass(frozen=True)
class ModelConfig:
    """The network's size. Its input widths come from the encoders."""

    hidden_dim: Width = 128
    """Width of the residual state; a block is four times as wide inside."""
    time_dim: Width = 32
    """Number of time features, 4 or more."""
    num_blocks: Depth = 3
    """Number of residual blocks."""


@dataclass(frozen=True, kw_only=True)
class Config(TrainingConfig):
    """Train a diffusion prior, or resume the run in --run-dir. With no flags: the demo."""

    run_dir: str = "runs/prior"
    """The run's folder. If it holds a checkpoint, the run resumes."""
    model: ModelConfig = field(default_factory=ModelConfig)
    filter: Filter = field(default_factory=Filter)

    text_encoder: str | None = None
    """A transformers name or folder, open_clip:ARCHITECTURE/WEIGHTS, or demo. Unset: that of
    --init-from or of a prepared cache; else MiniLM."""
    text_length: Side | None = 77
    """Captions are cut to this many tokens. None: the text encoder's limit."""
    image_encoder: str | None = None
    """Likewise, with DINOv2-small as the last resort."""
    demo_encoders: bool = True
    """Make the weight-free encoder demo the last resort for both, so that nothing is downloaded."""
    image_size: Side | None = None
    """Side of the image encoder's input, if not its own. Smaller is faster."""
    cache: bool = False
    """Encode the data once, into the run's folder, not at every step. Streams are never cached."""
    normalize: bool = False
    """Give embeddings unit length, then multiply them by --embedding-scale."""
    embedding_scale: Positive | None = None
    """Unset: the root of the width with --normalize, so that entries are about 1; else 1."""

    lr: NonNegative = 2e-3
    warmup_steps: NonNegative = 100
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    weight_decay: NonNegative = 0.01
    max_grad_norm: Positive | None = 5.0
    ema_warmup: bool = False
    text_dropout: Fraction = 0.1
    """Share of samples trained without their text, which guidance needs."""
    ema_start: Count = 200
    """The update at which the EMA starts; until then it equals the weights."""

    PACKAGE: ClassVar[str] = "prior"
    PRESETS: ClassVar[Mapping[str, Mapping[str, Any]]] = presets.PRESETS
    FIXED: ClassVar[tuple[str, ...]] = (
        *TrainingConfig.FIXED,
        *("model", "filter", "text_encoder", "image_encoder", "image_size"),
        *("text_length", "cache", "normalize", "embedding_scale"),
    )
    EARLY_STEPS: ClassVar[tuple[str, ...]] = ("warmup_steps", "ema_start")
    EPILOGUE: ClassVar[str] = other_names(original.NAMES)
    MAIN_FLAGS: ClassVar[Mapping[str, str]] = {
        "--text-encoder NAME": "The frozen encoder of captions.",
        "--image-encoder NAME": "The frozen encoder whose embeddings the prior learns to make.",
        "--model.hidden-dim N": "The network's width.",
    }
    EXAMPLES: ClassVar[tuple[str, ...]] = (
        "--data photos --time-budget 10m",
        "--data shards --preset original --nproc 8",
    )

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        return super().translate(original.in_our_terms(values))

    def resolved(self) -> Self:
        config = super().resolved()
        if config.model.time_dim < 4:
            raise UserError(f"`model.time_dim` must be 4 or more, not {config.model.time_dim}.")
        return config
