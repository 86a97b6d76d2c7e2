"""The settings of training."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from gencore import UserError
from gencore.settings import Count, Fraction, NonNegative, Positive, PositiveCount, RunConfig
from seqaware_ddpm import original_settings, presets
from seqaware_ddpm.checks import check_objective
from seqaware_ddpm.design import Architecture, Design, Diffusion, Pixels, Sampling


@dataclass(frozen=True)
class Optim:
    """The optimizer."""

    optimizer: Literal["Adam", "AdamW", "RMSProp", "SGD", "Muon"] = "Muon"
    """SGD has momentum 0.9 and no weight decay. Muon, for hidden convolutions, is ours."""
    lr: NonNegative = 5e-3
    """The learning rate, constant after the warm-up. With --init-from: Adam at 1e-4."""
    warmup_steps: Count = 20
    """Updates over which the rate rises to its value."""
    beta1: Fraction = 0.9
    """Decay of the mean gradient in Adam, AdamW and Muon."""
    beta2: Fraction = 0.99
    """Decay of the mean squared gradient in Adam, AdamW and Muon."""
    eps: Positive = 1e-8
    """Adam's epsilon."""
    amsgrad: bool = False
    """Use Adam's AMSGrad variant."""
    weight_decay: NonNegative = 0.0
    """Weight decay, on every parameter."""
    grad_clip: Positive | None = 1.0
    """Gradients are clipped to this norm."""


@dataclass(frozen=True)
class Evaluation:
    """Distances between samples and real images, during training and as the default of -eval."""

    every: Count = 0
    """Steps between scores, also taken at the last step; 0 for none."""
    num: PositiveCount = 256
    """Samples to score."""
    features: str = "dinov2"
    """inception, inception:PATH, dinov2, or the name of an image encoder."""
    feature_size: PositiveCount | None = None
    """Side of the encoder's input, if not its own. Smaller is faster."""
    reference: str | None = None
    """Other real images than the training data, or an .npz or .npy file with mu and sigma."""
    reference_count: PositiveCount | None = None
    """The most real images to use. Unset: as many as there are samples."""


@dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    """Train a sequence-aware DDPM, or resume the run in --run-dir. With no flags: the demo.
    --config also takes cifar10, celeba, afhq, ffhq64 or celebahq."""

    run_dir: str = "runs/seqaware-ddpm"
    """The run's folder. If it holds a checkpoint, ours or the original's, the run resumes."""
    init_from: str | None = None
    """Start from this model, with its architecture and schedule: a run folder, an export, a file
    of the original, or a diffusers DDPM such as google/ddpm-cifar10-32."""
    model: Architecture = field(default_factory=Architecture)
    diffusion: Diffusion = field(default_factory=Diffusion)
    pixels: Pixels = field(default_factory=Pixels)
    optim: Optim = field(default_factory=Optim)
    sampling: Sampling = field(default_factory=Sampling)
    evaluation: Evaluation = field(default_factory=Evaluation)

    num_consecutive_steps: Count = 2
    """K, the number of neighbouring timesteps whose errors are summed. A step costs K passes."""
    lamda: NonNegative = 4.0
    """Weight of the sequence-aware term. 0 is a plain DDPM, with one pass."""
    ema: bool = True
    """Keep an average of the weights, which is what samples and is exported."""
    ema_rate: Fraction = 0.995
    """Decay of that average."""
    ema_warmup: bool = True
    """Let the decay rise from 0, so that a short run's average forgets the first weights."""
    random_flip: bool = False
    """Mirror half of the training images."""
    epochs: PositiveCount | None = None
    """The run's length in passes over the data. It replaces --max-steps, unless only that is
    given."""
    snapshot_freq: Count = 0
    """Epochs between files model_EPOCH_ema.pth, as the original writes them; 0 for none."""

    dataset: Literal["CIFAR10", "CELEBA", "AFHQ", "FFHQ64", "CELEBAHQ", "LSUN"] | None = None
    """Without --data, read this data set from where the original keeps it, under EXP/datasets."""
    category: str | None = None
    """LSUN's category."""
    exp: str = "exp"
    """The original's working folder. --doc NAME makes EXP/logs/NAME the run's folder."""
    resume_training: bool = False
    """Refuse to start if there is nothing to resume."""

    PACKAGE: ClassVar[str] = "seqaware-ddpm"
    PRESETS: ClassVar[Mapping[str, Mapping[str, Any]]] = presets.PRESETS
    FIXED: ClassVar[tuple[str, ...]] = (
        *RunConfig.FIXED,
        *("model", "diffusion", "pixels", "random_flip", "ema", "optim.optimizer", "optim.amsgrad"),
    )
    ALIASES: ClassVar[Mapping[str, str]] = original_settings.ALIASES
    IGNORED: ClassVar[tuple[str, ...]] = ("comment", *original_settings.DEAD_KEYS)
    LAYERED: ClassVar[tuple[str, ...]] = ("dataset", "exp", "epochs", "max_steps", "init_from")

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        values = super().translate(original_settings.with_implied(values))
        return {"epochs": None, **values} if "max_steps" in values else values

    @classmethod
    def from_layers(cls, *layers: Mapping[str, Any]) -> Self:
        config = super().from_layers(*layers)
        if config.dataset:  # it stands for --data
            layers = ({"preset": "small"}, *layers)
            config = super().from_layers(*layers)
        if config.init_from and config.preset != "original":
            return super().from_layers(presets.FINE_TUNING, *layers)
        return config

    @classmethod
    def find_file(cls, name: str) -> Path:
        return original_settings.find_config(name)

    def resolved(self) -> Self:
        config = super().resolved()
        config.design().check()
        timesteps = config.diffusion.num_diffusion_timesteps
        check_objective(config.num_consecutive_steps, config.lamda, timesteps)
        if 1 in (config.optim.beta1, config.optim.beta2):
            raise UserError("`optim.beta1` and `optim.beta2` must each be below 1.")
        if config.optim.optimizer == "Muon" and config.fused_adamw:
            raise UserError("--fused-adamw cannot stand for Muon. Use --optim.optimizer AdamW.")
        if config.evaluation.num < 2:
            raise UserError("`evaluation.num` must be 2 or more.")
        if config.data is None and config.dataset:
            folder = original_settings.data_folder(config.exp, config.dataset, config.category)
            return replace(config, data=folder)
        return config

    def design(self) -> Design:
        return Design(self.model, self.diffusion, self.pixels, self.sampling)
