"""The settings of training, and of the sampling and scoring that a model keeps as defaults."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from gencore import UserError
from gencore.commands import parse_seeds
from gencore.settings import (
    Channels,
    Count,
    Depth,
    Fraction,
    NonNegative,
    Positive,
    PositiveCount,
    SampleCount,
    Side,
    Size,
    TrainingConfig,
    Width,
    updated,
)
from mdt_latent import presets
from mdt_latent.method.sizes import Route, check_routes, check_width, default_route
from mdt_latent.original import settings as original_keys

_MAX_SAMPLES = 10_000_000
MOST_SHOWN = 60
Sampler = Literal["heun", "ipndm", "ancestral"]
_OF_THE_SOURCE = ("pairs", "condition_data", "val_condition_data")


@dataclass(frozen=True)
class ModelConfig:
    """The network's size. --backbone DiT-B/2 sets depth, width, heads and patch."""

    architecture: Literal["dit", "conv_dit"] = "dit"
    """dit is the original's, trained as in EDM. conv_dit has convolutions, and flow matching."""
    depth: Depth = 3
    """Number of blocks."""
    hidden_size: Width = 192
    """Their width. Below the number of values in a patch, the output cannot be sharp."""
    num_heads: PositiveCount = 8
    """Their attention heads."""
    patch_size: PositiveCount | None = 8
    """Side of the square of latents that makes a token. None: as --most-tokens says."""
    coarsening: PositiveCount | None = 1
    """For conv_dit on pixels: its blocks see the means of squares of this side, and a thin head
    draws the pixels within them. None: as --most-tokens says, or 1 if the patch is given."""
    mlp_ratio: Positive = 2.0
    """Inner width of each MLP, as a multiple of its block's."""
    decoder_depth: Count = 1
    """Blocks of MaskDiT's decoder, which only a model that starts out masked has."""
    decoder_hidden_size: Width = 96
    """The decoder's width."""
    decoder_num_heads: PositiveCount = 4
    """The decoder's attention heads."""
    zero_init: bool = False
    """adaLN-Zero: each block starts as the identity. TREAD's code starts without it."""


@dataclass(frozen=True)
class EvalConfig:
    """Sampling, and the distance to real images."""

    every: Count = 0
    """Steps between distances, also measured at the last step; 0 for none."""
    cfg_scales: tuple[float | None, ...] = (1.3,)
    """Guidance scales, each with its own pictures and scores. None and 1 are unguided. The last
    one is the model's default for sampling."""
    num_samples: PositiveCount = 240
    """Images to generate for each scale."""
    seeds: str = "100000-149999"
    """One for each image, such as 1,2,5-10. The first num_samples are used."""
    class_idx: Count | None = None
    """Generate this class only, not random ones."""
    even_classes: bool = False
    """Draw all classes equally often, and not as often as the real images have them."""
    internal_guidance: float = 1.0
    """For conv_dit: guidance away from the estimate of its early blocks; 1 is none."""
    sampler: Sampler = "heun"
    """heun is EDM's, with two calls of the model a step. ipndm makes one, and needs fewer steps.
    ancestral makes one and adds fresh noise, as DDPM does."""
    num_steps: SampleCount = 128
    """Steps of the sampler."""
    churn: NonNegative = 128.0
    """EDM's S_churn: how much fresh noise heun adds."""
    batch_size: SampleCount = 100
    """Images generated at once on each device."""
    reference: str | None = None
    """Real images, or an .npz file with their mu and sigma. Unset: the training images."""
    reference_count: PositiveCount | None = 1000
    """The most real images to use; None for all."""
    features: str = "demo"
    """inception, inception:PATH, dinov2, or another image encoder."""
    feature_size: Side | None = None
    """Side of that encoder's input, if not its own. Smaller is faster."""
    feature_batch_size: SampleCount = 64
    """Images that it reads at once."""
    save_images: bool = False
    """Keep each evaluation's images, in a folder of their own under fid/."""
    subdirs: bool = False
    """Put those in a folder for each thousand seeds."""

    def changed(self, **values: Any) -> Self:
        """With each value that is not None, checked."""
        given = {key: value for key, value in values.items() if value is not None}
        keeps_churn = given.get("sampler", "heun") == "heun"
        options = updated(self, given if keeps_churn else {"churn": 0, **given})
        if options.churn and options.sampler != "heun":
            raise UserError(
                f"{options.sampler} takes no `churn`. Set it to 0, or use the sampler heun."
            )
        return options

    def seed_list(self) -> list[int]:
        ranges = parse_seeds(self.seeds)
        if self.num_samples > _MAX_SAMPLES:
            raise UserError(f"`num_samples` may be at most {_MAX_SAMPLES:,}.")
        seeds = list(dict.fromkeys(itertools.islice(itertools.chain(*ranges), self.num_samples)))
        if len(seeds) < self.num_samples:
            raise UserError(
                f"`num_samples` is {self.num_samples}, but `seeds` ({self.seeds}) gives "
                f"{len(seeds)} different ones. Widen the range, without repeats, or ask for fewer."
            )
        return seeds

    def internal_scale(self, guidance: float | None) -> float:
        """The internal guidance beside a given `guidance`, where 1 is none of any kind."""
        return 1.0 if guidance == 1 else self.internal_guidance

    def guiding(self, scale: float) -> dict[str, Any]:
        """The keywords of `generate` for one of `scales`. Even 1 keeps the internal guidance."""
        return {"guidance": scale, "internal_guidance": self.internal_guidance}

    def scales(self) -> list[float]:
        """Each once, with 1 for unguided."""
        scales = [1.0 if scale is None else scale for scale in self.cfg_scales]
        if not scales or not all(map(math.isfinite, scales)):
            raise UserError("`cfg_scales` needs one finite number or more; 1 is unguided.")
        return list(dict.fromkeys(scales))


@dataclass(frozen=True, kw_only=True)
class Config(TrainingConfig):
    """Train a diffusion transformer, or resume the run in --run-dir. With no flags: the demo.

    Hydra's arguments work beside the flags: key=value overrides of the original's tree,
    --config-dir DIR, --config-name NAME, and --multirun (-m) for sweeps.
    """

    run_dir: str = "runs/mdt-latent"
    """The run's folder. If it holds a checkpoint, the run resumes."""
    model: ModelConfig = field(default_factory=ModelConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    most_tokens: PositiveCount = 64
    """About how many tokens a picture makes where the patch is None. They set a step's cost."""
    preview_count: PositiveCount | None = None
    """The most pictures in a preview. None: 60, or fewer where decoding is slow."""

    mode: Literal["plain", "masked", "routed"] | None = "routed"
    """Unset: routed if there are --routes, else masked if --mask-ratio is above 0, else plain."""
    mask_ratio: Fraction | None = None
    """Share of tokens left out, masked or on each route; 0 trains on all. Unset: 0.5, or what
    each route says."""
    routes: tuple[tuple[float, int, int], ...] = ()
    """RATIO FIRST_BLOCK LAST_BLOCK for each route. Unset: 0.5 from block 2 to depth − 4, or
    from 1 to depth − 2 below 10 blocks."""
    mae_loss_coef: NonNegative = 0.1
    """Weight of the masked mode's reconstruction loss."""

    condition: Literal["auto", "class", "caption", "image", "image-embedding", "none"] = "auto"
    """What guides a picture. auto: as in --init-from or in prepared shards; else the class, if the
    data has classes."""
    condition_from: str | None = None
    """For the condition image: make it from each picture, as gray, edges or downscale:4. Or see
    --pairs, --condition-data and --source.condition-column."""
    label_maps: bool | None = None
    """Whether those conditions are resized without mixing their colours. None: by a look."""
    text_encoder: str | None = None
    """For captions: a transformers name or folder, open_clip:ARCHITECTURE/WEIGHTS, or demo. Unset:
    MiniLM."""
    text_length: Side | None = 77
    """Captions are cut to this many tokens. None: the text encoder's limit."""
    image_encoder: str | None = None
    """Likewise for image embeddings, where it is DINOv2-small."""
    demo_encoders: bool = True
    """Where those two are unset, take the weight-free encoder demo, which needs no download."""
    image_encoder_size: Side | None = None
    """Side of that encoder's input, if not its own, as prior's --image-size. Smaller is faster."""
    cache: bool | None = None
    """Encode the data once, into $GENCORE_CACHE, not at every step. None: if the condition has an
    encoder, or as --cache-images says."""
    cache_images: bool = False
    """Where --cache is None, also cache an autoencoder's latents, or up to 20,000 images."""
    max_pictures: PositiveCount | None = None
    """The cache holds only so many pictures, from every class. None: as many as --time-budget
    pays for, or all."""
    codec_precision: Literal["fp32", "bf16", "fp16"] | None = None
    """With which the cache is encoded. None: as --precision, or on a CPU the faster one."""

    codec: str | None = None
    """pixels, or the name or folder of one of diffusers' image autoencoders. Unset: that of the
    shards or of --init-from; else pixels for images, and sd-vae for latents with 4 channels."""
    largest_pixel_size: PositiveCount | None = None
    """Where --codec is unset, larger photographs go through sd-vae. None: no limit."""
    latent_scale: Positive | None = None
    """Latents are multiplied by this. Unset: the codec's own factor, or --pixel-scale."""
    pixel_scale: Positive | None = None
    """That factor for pixels, which run from -1 to 1 before it. Unset: 1."""
    image_size: Size | None = None
    """Images are scaled and cropped to this side, or width and height such as 128x96. Unset: as
    shards or --input-size decide, or else in the shape of the pictures, and never enlarged."""
    usual_size: Side = 16
    """Where --image-size is unset, pictures get about as many pixels as a square of this side."""
    channels: Channels = "auto"
    """1 for grey, 3 for colour, 4 with transparency. auto: as the pictures are."""
    input_size: Size | None = None
    """Size of the latents. Unset: as the data and the codec give it."""
    in_channels: Width | None = None
    """Channels of the latents. Unset: likewise."""
    num_classes: Count | None = None
    """Labels run from 0 to below this; 0 ignores them. Unset: as the data has them."""

    sigma_data: Positive = 0.15
    """The spread of clean latents that EDM's preconditioning assumes."""
    p_mean: float | None = 0.9
    """Mean of the logarithm of the training noise level. None: 0.4 on pixels, and 0 on latents."""
    p_std: NonNegative = 0.7
    """Its standard deviation."""
    sigma_min: NonNegative = 0.5
    """Raises the sampler's lowest noise level, 0.002."""
    sigma_max: Positive | None = 10.0
    """Its highest; None is 80."""
    noise_scale: Positive | None = 1.0
    """Multiplies the noise of training and the sampler's highest level. None: the side over 32,
    since more pixels average more noise away."""
    inherit_noise_range: bool = False
    """With --init-from, take those two from its model, unless they are given."""
    class_drop_prob: Fraction = 0.1
    """Share of samples trained without their condition, which guidance needs."""

    bold_positions: bool = True
    """Start with position tables that tell a few tokens apart more clearly than DiT's do."""
    optimizer: Literal["adamw", "adam", "rmsprop", "sgd", "muon"] = "muon"
    lr: NonNegative | None = 6e-4  # type: ignore[assignment]
    """The learning rate after the warm-up. None: for conv_dit 2e-3 × √(96 / width), falling as
    1 / width past 256, and a fifth of that with --init-from."""
    warmup_steps: NonNegative = 50
    cooldown: tuple[Count, Count] | None = (800, 2700)
    """Between these two steps the rate falls to a twentieth. Unset: see --cooldown-share."""
    augment: bool | None = False
    """For conv_dit: non-leaky augmentation of the images. None is off."""
    augment_latents: bool | None = False
    """For conv_dit: shift the latents, and tell the network, so that nothing is encoded again and
    nothing leaks. None: if the run has over 250 epochs."""
    latent_views: Literal[1, 2, 3, 4, 5, 6, 7, 8] | None = None
    """For conv_dit: cache so many views of each picture, which are plain, mirrored, zoomed or
    upside down, and tell the network. None: as many as --time-budget pays for, or 1."""
    dropout: Fraction | None = None
    """For conv_dit. Unset: 0.1 with --augment, and otherwise 0."""
    repa: str | None = None
    """For conv_dit: also learn to predict the features of this model, such as
    facebook/dinov2-small (REPA)."""
    max_epochs: PositiveCount | None = None
    """End after this many passes over the data, if that comes before --max-steps."""
    load_ckpt: bool = False
    """If the run's folder holds the original's latest.pt, go on from it, optimizer included."""

    PACKAGE: ClassVar[str] = "mdt-latent"
    PRESETS: ClassVar[Mapping[str, Mapping[str, Any]]] = presets.PRESETS
    FIXED: ClassVar[tuple[str, ...]] = (
        *TrainingConfig.FIXED,
        *("model", "mode", "mask_ratio", "routes", "codec", "latent_scale", "sigma_data"),
        *("image_size", "input_size", "in_channels", "num_classes", "bold_positions", "dropout"),
        *("augment", "repa", "condition", "text_encoder", "image_encoder", "image_encoder_size"),
        *("condition_from", "label_maps", "text_length", "cache", "channels"),
        *("max_pictures", "codec_precision", "noise_scale", "augment_latents", "latent_views"),
    )
    LADDER: ClassVar[Sequence[tuple[Mapping[str, Any], int]]] = presets.LADDER
    SIZES: ClassVar[tuple[str, ...]] = ("model",)
    # Latents without augmentation then overfit enough to end a run. Until then they give the
    # sharper shapes, though their held-out loss is the higher one.
    MANY_EPOCHS: ClassVar[int] = 250
    MAIN_FLAGS: ClassVar[Mapping[str, str]] = {
        "--condition KIND": "The guide: class, caption, image, image-embedding or none.",
        "--pairs left|right": "For pairs in one file: the half that is the condition.",
        "--condition-data DIR": "For pairs in two folders: the conditions, under the same names.",
        "--condition-from HOW": "Make the conditions: gray, edges or downscale:4.",
        "--text-encoder NAME": "The frozen encoder of captions.",
        "--image-encoder NAME": "The frozen encoder for image embeddings.",
        "--codec NAME": "pixels, or a diffusers autoencoder on whose latents to train.",
        "--backbone NAME": "One of DiT's sizes, such as DiT-B/2.",
        "--mode MODE": "plain, masked (MaskDiT) or routed (TREAD).",
    }
    EXAMPLES: ClassVar[tuple[str, ...]] = (
        "--data photos --image-size 32 --time-budget 10m",
        "--data photos --condition caption --time-budget 8h --nproc 8",
    )

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        ours = original_keys.to_our_keys(values)
        ours = {f"source.{key}" if key in _OF_THE_SOURCE else key: ours[key] for key in ours}
        if "cooldown" in ours:  # so that --cooldown None is a constant rate
            ours.setdefault("cooldown_share", 0.0)
        if str(ours.get("eval.sampler", "heun")).lower() != "heun":
            ours.setdefault("eval.churn", 0.0)
        return super().translate(ours)

    def resolved(self) -> Self:
        config = super().resolved()._with_pairs()
        lowest, highest = config.noise_range()
        if lowest >= highest:
            raise UserError("`sigma_min` and `sigma_max` leave the sampler no range. Widen it.")
        if config.mode == "plain" and config.mask_ratio:
            raise UserError("--mode plain drops no tokens. Leave out it or --mask-ratio.")
        if config.optimizer != "adamw" and config.load_ckpt:
            raise UserError("--load-ckpt needs --optimizer adamw.")
        if config.cooldown and config.cooldown[0] >= config.cooldown[1]:
            raise UserError("`cooldown` must be two steps, the earlier one first.")
        config.eval.changed().seed_list()
        config.eval.scales()
        if config.init_from is None:  # otherwise the sizes are yet to be read
            check_width(config.model.hidden_size, config.model.num_heads, "model.")
            check_routes(config.token_dropping()[1], config.model.depth)
        return config

    def for_length(self, steps: int) -> dict[str, Any]:
        settings = super().for_length(steps)
        if self.cooldown and not self.is_typed("cooldown"):  # a preset's steps become a share
            share = round(1 - self.cooldown[0] / self.cooldown[1], 6)
            settings |= {"cooldown": None, "cooldown_share": share}
        return settings

    def most_steps(self, sample_count: int | None) -> int | None:
        if self.max_epochs and sample_count:
            return max(1, self.max_epochs * sample_count // self.global_batch_size)
        return None

    def _with_pairs(self) -> Self:
        if not (self.condition_from or self.source.is_paired):
            return self
        if not re.fullmatch(r"gray|edges|downscale:([2-9]|[1-9]\d)", self.condition_from or "gray"):
            raise UserError(
                "--condition-from takes gray, edges, or downscale with a factor from 2 to 99 as in "
                f"downscale:4, not {self.condition_from!r}."
            )
        if self.condition_from and self.source.is_paired:
            raise UserError("--condition-from and pairs both give the conditions. Give one.")
        if self.condition not in ("auto", "image"):
            raise UserError(f"Pairs need --condition image, not {self.condition}.")
        return replace(self, condition="image")

    def learning_rate(self, step: int) -> float:
        length = self.length_at(step)
        first, last = self.cooldown or ((1 - self.cooldown_share) * length, length)
        cooled = min(max(step - first, 0) / (last - first), 1) if last > first else 0
        assert self.lr is not None, "`resolve` fills it in"
        return self.lr * self.warmup(step) * (1 - 0.95 * cooled)

    def noise_range(self) -> tuple[float, float]:
        """The sampler's lowest and highest noise level."""
        return max(self.sigma_min, 0.002), self.sigma_max or 80.0

    def token_dropping(self) -> tuple[float, list[Route]]:
        """The masked mode's ratio and the routed mode's routes. At most one of them is set."""
        ratio = self.mask_ratio
        mode = self.mode or ("routed" if self.routes else "masked" if ratio else "plain")
        if mode == "plain" or ratio == 0:
            return 0.0, []
        if mode == "masked":
            return ratio or 0.5, []
        routes = [Route(*route) for route in self.routes] or [default_route(self.model.depth)]
        return 0.0, [Route(ratio or own, start, end) for own, start, end in routes]
