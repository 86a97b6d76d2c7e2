"""The settings of training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from gencore import UserError
from gencore.settings import (
    BelowOne,
    Channels,
    Count,
    Depth,
    Fraction,
    NonNegative,
    Positive,
    PositiveCount,
    SampleCount,
    Side,
    TrainingConfig,
    Width,
    other_names,
)
from paella.original import settings as original
from paella.presets import LADDER, ORIGINAL_COLUMNS, ORIGINAL_DATA, PRESETS


@dataclass(frozen=True)
class UNetConfig:
    """The U-Net's size. Its vocabulary and text widths come from the frozen parts."""

    c_hidden: Width = 128
    """Width of the coarsest level; each finer one has half."""
    c_r: Width = 32
    """Number of time features, 4 or more."""
    down_levels: tuple[Depth, ...] = (1, 1, 1)
    """Blocks going down, for each level from the finest. The second level also has attention."""
    up_levels: tuple[Depth, ...] = (2, 3, 1)
    """Blocks going up, for each level from the coarsest. The last entry is unused."""
    num_heads: PositiveCount = 4
    """Attention heads."""
    transformer_depth: Depth = 1
    """Layers in each transformer."""

    def check(self) -> None:
        levels = len(self.down_levels)
        if levels < 2 or len(self.up_levels) != levels:
            raise UserError("`unet.down_levels` and `unet.up_levels` need one length, 2 or more.")
        width = self.c_hidden >> (levels - 2)
        if not width or width % 32 or width % self.num_heads:
            raise UserError(
                f"`unet.c_hidden` {self.c_hidden} gives the second of {levels} levels a width of "
                f"{width}. It must be a multiple of 32 and of `unet.num_heads`."
            )
        if self.c_r < 4:
            raise UserError(f"`unet.c_r` must be 4 or more, not {self.c_r}.")


@dataclass(frozen=True)
class Sampling:
    """How pictures are drawn. It is stored with the model, as the default of paella-sample."""

    steps: SampleCount = 12
    """Rounds of predicting and renoising."""
    temperature: tuple[NonNegative, NonNegative] = (1.0, 1.0)
    """At the first step and at the last."""
    guidance: float | None = None
    """Classifier-free guidance; unset for none."""
    guidance_mode: Literal["standard", "three_way"] = "standard"
    """three_way, the fork's, also steers away from each condition alone."""
    typical_mass: Positive | None = 0.2
    """Probability that the typical filter keeps; unset for no filter."""
    typical_min_tokens: PositiveCount = 1
    """The fewest labels that it keeps."""
    renoise_steps: Count | None = None
    """Steps after which tokens are noised again; unset for all but the last."""
    renoise_mode: Literal["start", "prev", "rand"] = "start"
    """The noise: the first tokens, the step's input, or fresh ones."""


@dataclass(frozen=True, kw_only=True)
class Config(TrainingConfig):
    """Train Paella, or resume the run in --run-dir. With no flags: the demo."""

    run_dir: str = "runs/paella"
    """The run's folder. If it holds a checkpoint, the run resumes."""
    unet: UNetConfig = field(default_factory=UNetConfig)
    sampling: Sampling = field(default_factory=Sampling)

    drop_levels: bool = True
    """Leave out the finest levels if the images have too few tokens for them. Giving the levels
    turns this off."""
    image_size: Side | None = None
    """Side of the training images. Unset: --usual-size, unless that would enlarge them."""
    usual_size: Side = 32
    """See --image-size."""
    channels: Channels = "auto"
    """1 for grey samples, 3 for colour. auto: as the pictures are. Transparency is flattened."""
    tokenizer: str = "patches"
    """patches or smooth-patches (a codebook fitted to the data), rudalle, a Gumbel VQGAN's file, a
    diffusers VQModel as NAME[:SUBFOLDER], or a paella model whose tokenizer to take."""
    num_codebook_vectors: SampleCount | None = None
    """The vocabulary. Unset: the tokenizer's own, and 512 for patches."""
    patch_size: Literal[1, 2, 4, 8] = 4
    """Side of a patch, for the tokenizer patches."""
    text_encoders: tuple[str, ...] = ("demo",)
    """One or two, each a transformers name or folder, open_clip:ARCHITECTURE/WEIGHTS, or demo.
    none trains an unconditional model, as data without captions does."""
    text_length: Side | None = 77
    """Captions are cut or padded to this many tokens. None: as many as the longest needs."""
    attend_to_padding: bool = False
    """Give transformers encoders no mask, and pool over the padding too, as the original does."""
    filter_metadata: bool = False
    """Keep only samples whose JSON has a width and height of 256 or more and punsafe up to 0.99."""
    cache: bool = False
    """Encode the data once, into the run's folder, not at every step. Streams are never cached."""

    fast_init: bool = True
    """Start with every block switched on; the original's start almost off, and learn slowly."""
    init_from_codes: bool = False
    """With --fast-init, start tokens that look alike with similar embeddings."""
    lr: NonNegative = 4e-3
    warmup_steps: NonNegative = 0.1
    """Steps to the one-cycle schedule's peak; below 1, a share of the run."""
    finetune: bool = False
    """Start at the full rate, with no warm-up. Weights come from --init-from."""
    betas: tuple[BelowOne, BelowOne] = (0.95, 0.99)
    """Adam's decay rates. The schedule moves the first, so only the second (--beta2) is free."""
    weight_decay: NonNegative = 0.01
    label_smoothing: Fraction = 0.1
    """Of the cross-entropy."""
    dropout: Fraction | None = 0.0
    """Dropout in the convolutional blocks. None: 0.1 if the run has over 100 epochs."""
    text_dropout: Fraction = 0.1
    """Share of samples trained without their text, which guidance needs."""
    eval_features: str = "dinov2"
    """The features in which paella-eval measures distances, unless it is given --features."""
    log_captions: bool = True
    """Also draw --prompts whenever pictures are made."""
    prompts: tuple[str, ...] = ("a furry cat", "a red ball", "a horse", "a river bank at sunset")
    """The fixed prompts."""
    devices: tuple[Count, ...] = ()
    """The GPUs to use, by number, with a process for each; in place of --nproc."""

    PACKAGE: ClassVar[str] = "paella"
    PRESETS: ClassVar[Mapping[str, Mapping[str, Any]]] = PRESETS
    ENCODING: ClassVar[tuple[str, ...]] = (
        *("image_size", "tokenizer", "num_codebook_vectors", "patch_size"),
        *("text_encoders", "text_length", "attend_to_padding", "filter_metadata"),
    )
    """The settings that decide what the data turns into."""
    FIXED: ClassVar[tuple[str, ...]] = (
        *TrainingConfig.FIXED,
        *ENCODING,
        *("unet", "drop_levels", "cache", "ema_decay", "channels"),
    )
    LADDER: ClassVar[Sequence[tuple[Mapping[str, Any], int]]] = LADDER
    SIZES: ClassVar[tuple[str, ...]] = ("unet",)
    EPILOGUE: ClassVar[str] = other_names(original.NAMES)
    MAIN_FLAGS: ClassVar[Mapping[str, str]] = {
        "--tokenizer NAME": "patches, rudalle, or a diffusers VQModel such as vqvae-hpu exports.",
        "--text-encoders NAMES": "One or two frozen encoders of captions, or none.",
        "--unet.c-hidden N": "The U-Net's width.",
    }
    EXAMPLES: ClassVar[tuple[str, ...]] = (
        "--data photos --image-size 32 --time-budget 10m",
        "--data photos --tokenizer tokenizer --time-budget 8h --nproc 8",
    )

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.keys() & {"unet.down_levels", "unet.up_levels"}:
            values = {"drop_levels": False, **values}
        return super().translate(original.in_our_terms(values))

    def larger_sizes(self) -> Sequence[tuple[Mapping[str, Any], int]]:
        """A few hundred patches limit the pictures long before the largest networks do."""
        sizes = super().larger_sizes()
        return sizes[:1] if self.tokenizer in ("patches", "smooth-patches") else sizes

    def side(self) -> int:
        """Of the training images, as far as it is known."""
        return self.image_size or self.usual_size

    def resolved(self) -> Self:
        if self.devices and self.nproc not in (1, len(self.devices)):
            raise UserError("--devices starts a process for each GPU. Leave out --nproc.")
        config = replace(self, nproc=len(self.devices)) if self.devices else self
        config = super(Config, config).resolved()
        config.unet.check()
        if len(config.text_encoders) not in (1, 2):
            raise UserError("`text_encoders` takes one or two names.")
        if config.finetune and config.warmup_steps not in (0, Config.warmup_steps):
            raise UserError("--finetune has no warm-up. Leave out it or --warmup-steps.")
        if config.betas[0] != Config.betas[0] or config.optimizer in ("sgd", "rmsprop"):
            raise UserError(
                "The one-cycle schedule sets the first of `betas`. Change only --beta2, and use "
                "the optimizer adamw, adam or muon."
            )
        if config.data == ORIGINAL_DATA:
            unset = {k: v for k, v in ORIGINAL_COLUMNS.items() if not getattr(config.source, k)}
            config = replace(config, source=replace(config.source, **unset))  # type: ignore[arg-type]
        return config
