"""The settings of training, and the three presets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from gencore import UserError
from gencore.settings import Count, Fraction, NonNegative, Positive, PositiveCount, RunConfig
from prior.filters import Filter

CLIP = "open_clip:ViT-H-14/laion2b_s32b_b79k"
SMALL_TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SMALL_IMAGE_ENCODER = "facebook/dinov2-small"


@dataclass(frozen=True)
class ModelConfig:
    """The network's size. Its input widths come from the encoders."""

    hidden_dim: PositiveCount = 128
    """Width of the residual state; a block is four times as wide inside."""
    time_dim: PositiveCount = 32
    """Number of time features, 4 or more."""
    num_blocks: PositiveCount = 3
    """Number of residual blocks."""


@dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    """Train a diffusion prior, or resume the run in --run-dir. With no flags: the demo."""

    run_dir: str = "runs/prior"
    """The run's folder. If it holds a checkpoint, the run resumes."""
    model: ModelConfig = field(default_factory=ModelConfig)
    filter: Filter = field(default_factory=Filter)

    text_encoder: str | None = None
    """A transformers name or folder, open_clip:ARCHITECTURE/WEIGHTS, or demo. Unset: that of
    --init-from or of a prepared cache; else demo in the preset demo, and MiniLM in small."""
    image_encoder: str | None = None
    """Likewise; in small the last resort is DINOv2-small."""
    image_size: PositiveCount | None = None
    """Side of the image encoder's input, if not its own. Smaller is faster."""
    cache: bool = False
    """Encode the data once, into the run's folder, not at every step. Streams are never cached."""
    normalize: bool = False
    """Give embeddings unit length, then multiply them by --embedding-scale."""
    embedding_scale: Positive | None = None
    """Unset: the root of the width with --normalize, so that entries are about 1; else 1."""

    lr: NonNegative = 2e-3
    """AdamW's learning rate after the warm-up."""
    warmup_updates: Count = 100
    """Updates over which the rate rises from 0."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegative = 0.01
    """AdamW's weight decay, on every parameter."""
    max_grad_norm: Positive | None = 5.0
    """Gradients are clipped to this norm."""
    text_dropout: Fraction = 0.1
    """Share of samples trained without their text, which guidance needs."""
    ema_decay: Fraction = 0.99
    """Decay of the weight average, which is what samples and is exported."""
    ema_start: Count = 200
    """The first update that is averaged; until then the average equals the weights."""

    PACKAGE: ClassVar[str] = "prior"
    PRESETS: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "demo": {"max_steps": 1500, "global_batch_size": 128, "log_every": 100},
        "small": {
            "model": {"hidden_dim": 448, "time_dim": 64, "num_blocks": 2},
            "cache": True,
            "normalize": True,
            "max_steps": 3000,
            "global_batch_size": 128,
            "weight_decay": 0.1,
            "ema_decay": 0.997,
            "ema_start": 500,
            "precision": "auto",
            "tf32": True,
            "source": {"fast_images": True},
        },
        "original": {
            "model": {"hidden_dim": 1280, "time_dim": 64, "num_blocks": 48},
            "filter": {
                "min_size": 512,
                "max_pwatermark": 0.5,
                "aesthetic_threshold": 5.0,
                "unsafe_threshold": 0.99,
            },
            "text_encoder": CLIP,
            "image_encoder": CLIP,
            "image_size": 224,
            "max_steps": 500_000,
            "global_batch_size": 512,
            "lr": 3e-4,
            "warmup_updates": 10_000,
            "ema_decay": 0.999,
            "ema_start": 5000,
            "precision": "fp16",
            "workers": 8,
            "save_every": 500,
            "keep_last": 2,
            "sample_every": 5000,
            "wandb_name": "prior_v1",
        },
    }
    FIXED: ClassVar[tuple[str, ...]] = (
        *RunConfig.FIXED,
        *("model", "filter", "text_encoder", "image_encoder", "image_size"),
        *("cache", "normalize", "embedding_scale"),
    )
    ALIASES: ClassVar[Mapping[str, str]] = {
        "updates": "max_steps",
        "batch_size": "global_batch_size",
        "grad_accum_steps": "accumulation",
        "print_every": "save_every",
        "dataset_path": "data",
        "wandv_project": "wandb_project",
        "wandv_entity": "wandb_entity",
        "wandb_run_name": "wandb_name",
        "min_size": "filter.min_size",
        "max_pwatermark": "filter.max_pwatermark",
        "aesthetic_threshold": "filter.aesthetic_threshold",
        "unsafe_threshold": "filter.unsafe_threshold",
        "clip_model_name": "clip_model_name",
        "checkpoint_path": "checkpoint_path",
    }

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        values = super().translate(values)
        if "clip_model_name" in values:
            name = values.pop("clip_model_name")
            parts = name if isinstance(name, list | tuple) else [name]
            clip = "open_clip:" + "/".join(map(str, parts))
            values = {"text_encoder": clip, "image_encoder": clip, **values}
        if "checkpoint_path" in values:
            # The original goes on from that file if it exists. Ours saves in a folder beside it.
            path = Path(str(values.pop("checkpoint_path")))
            start = {"init_from": str(path)} if path.is_file() else {}
            values = {"run_dir": str(path.parent / path.stem), **start, **values}
        return values

    def resolved(self) -> Self:
        config = super().resolved()
        if config.model.time_dim < 4:
            raise UserError(f"`model.time_dim` must be 4 or more, not {config.model.time_dim}.")
        if 1 in config.betas:
            raise UserError("`betas` must each be below 1.")
        return config
