"""What a run starts from: its data, its frozen parts, and a U-Net that fits them."""

from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import torch

from gencore import UserError
from gencore.console import say, warn
from gencore.data import Cache, IndexedSource, Source
from gencore.layers import swap_in_cpu_kernels
from gencore.processes import World, mark_each_call
from gencore.runs import Run, SavedModel, load_weights
from gencore.settings import updated
from gencore.training import Muon, fast_optimizer, may_overfit
from paella.config import Config, UNetConfig
from paella.data.examples import (
    CACHED_TOKENIZER,
    Examples,
    for_uncaptioned,
    new_tokenizer,
    open_captioned,
)
from paella.data.text import NO_TEXT, TextReader
from paella.data.tokenizer import FITTED, Tokenizer, open_tokenizer
from paella.method.unet import DenoiseUNet
from paella.pipeline import read_paella, require_text_widths, text_recipe, unet_weights


def model_and_examples(run: Run[Config], world: World) -> tuple[DenoiseUNet, Examples]:
    """`examples.config` has the settings that came from `init_from` or from a cache filled in."""
    config = run.config
    config.require_data()
    start, tokenizer = None, None
    if run.saved_description is not None:
        tokenizer = Tokenizer(**run.saved_description["tokenizer"])
        tokenizer.network.load_state_dict(run.saved_part("tokenizer"))
    elif config.init_from:
        start = read_paella(config.init_from)
        tokenizer = Tokenizer.from_saved(start, config.init_from)
        config = _as_in_model(config, start, tokenizer)

    earlier = run.saved_description or (start and start.description)
    source = open_captioned(config.data, config.source, config.image_size)
    if isinstance(source, Cache):
        config, tokenizer = _as_in_cache(config, source, tokenizer, start)
    reads_text = tuple(earlier["text"]["text_encoders"]) != NO_TEXT if earlier else False
    config = for_uncaptioned(config, source, keeps_encoders=reads_text)
    config = config.with_length(source.sample_count())
    dropout = config.dropout
    if dropout is None:  # augmentation would mean running the tokenizer at every step
        dropout = 0.1 if may_overfit(config, source.sample_count(), "--dropout") else 0.0
        config = replace(config, dropout=dropout)
    if run.is_new:
        _warn_of_unused(config, source)
    read_text = TextReader(text_recipe(config), world.device)
    if start is not None:
        require_text_widths(start.description["sizes"], read_text)
    tokenizer = (tokenizer or new_tokenizer(config, source)).to(world.device)
    grid, _ = tokenizer.grid_for(config.image_size, config.image_size)
    if run.is_new and tokenizer.trained_size not in (None, config.image_size):
        say(
            f"note: the tokenizer was trained at {tokenizer.trained_size} px, and this run uses "
            f"{config.image_size}. For the same size, give --image-size {tokenizer.trained_size}."
        )
    if run.is_new and start is None:
        config = _shallow_enough(config, grid)
    examples = Examples(source, tokenizer, read_text, config)
    examples.config = replace(config, num_codebook_vectors=tokenizer.vocabulary)

    world.seed(config.seed)
    c_clip, context_dim = read_text.widths
    model = DenoiseUNet(
        tokenizer.vocabulary,
        c_clip=c_clip,
        context_dim=context_dim,
        dropout=dropout,
        **asdict(config.unet),
    )
    if start is not None:
        load_weights(model, unet_weights(start), str(config.init_from))
    elif config.fast_init:
        model.start_fast()
        if config.preset == "modern" and (codes := tokenizer.codes()) is not None:
            model.start_from_codes(codes.cpu())
    if world.kind == "cpu" and config.cpu_kernels:
        swap_in_cpu_kernels(model)
    mark_each_call(model.to(world.device).clf)  # as in `pipeline.build`, for the previews
    say(f"{sum(p.numel() for p in model.parameters()):,} parameters.")
    return model, examples


def make_optimizer(model: DenoiseUNet, config: Config, world: World) -> torch.optim.Optimizer:
    settings: dict[str, Any] = {"eps": config.eps, "weight_decay": config.weight_decay}
    if config.optimizer == "adamw":
        return fast_optimizer(torch.optim.AdamW, model.parameters(), world, **settings)
    hidden = [
        weight
        for name, weight in model.named_parameters()
        if "_blocks." in name
        and "cond_mapper" not in name
        and min(weight.shape[:2]) > 1
        and weight.ndim > 1
    ]
    return Muon(model.parameters(), hidden, iterations=3, **settings)


def _as_in_model(config: Config, start: SavedModel, tokenizer: Tokenizer | None) -> Config:
    """Typed text settings and image sizes are obeyed. The weights decide the rest."""
    origin, sizes, text = (
        str(config.init_from),
        start.description["sizes"],
        start.description["text"],
    )
    values = {f"unet.{field.name}": sizes[field.name] for field in fields(UNetConfig)}
    values["num_codebook_vectors"] = sizes["num_labels"]
    if not start.config and config.is_typed("unet.num_heads"):  # the original's files cannot tell
        del values["unet.num_heads"]
    if text["text_encoders"]:
        values |= {key: value for key, value in text.items() if not config.is_typed(key)}
    if tokenizer is not None:
        values["tokenizer"] = start.config.get("tokenizer", origin)
        if values["tokenizer"] in FITTED:
            values["patch_size"] = tokenizer.stride
        if (
            config.is_typed("tokenizer")
            and config.tokenizer not in (*FITTED, values["tokenizer"])
            and open_tokenizer(config.tokenizer).fingerprint() == tokenizer.fingerprint()
        ):
            del values["tokenizer"]  # the same one under another name
    elif config.tokenizer in FITTED:
        raise UserError(
            f"{origin} does not hold its tokenizer, and a new codebook would not match "
            "its tokens. Give --tokenizer rudalle, or the tokenizer's file."
        )
    config = config.adopt(values, origin)
    config.unet.check()
    say(f"Starting from {origin}, with its sizes and the frozen parts that it records.")
    return config


def _as_in_cache(
    config: Config, cache: Cache, tokenizer: Tokenizer | None, start: SavedModel | None
) -> tuple[Config, Tokenizer]:
    """A cache brings its own encoding. What was typed, and a model's own, must agree with it."""
    text = start.description["text"] if start else {}
    wanted = [*config.typed_keys(), *(text if text.get("text_encoders") else ())]
    settings = {key: value for key, value in config.flat().items() if value is not None}
    cache.require(**{k: settings[k] for k in wanted if k in Config.ENCODING and k in settings})
    if tokenizer is None:
        file = Path(cache.name, CACHED_TOKENIZER)
        if not file.exists():
            raise UserError(f"{cache.name} lacks its tokenizer. Run its paella-prepare again.")
        tokenizer = open_tokenizer(str(file))
    cache.require(tokenizer_weights=tokenizer.fingerprint())
    return updated(config, {key: cache.recipe[key] for key in Config.ENCODING}), tokenizer


def _shallow_enough(config: Config, grid: int) -> Config:
    """Without the finest levels, if the coarsest would be mostly padding. Typed levels stay."""
    down, up = config.unet.down_levels, config.unet.up_levels
    if any(map(config.is_typed, ("unet.down_levels", "unet.up_levels"))):
        return config
    while len(down) > 2 and grid < 2 ** len(down):
        down, up = down[1:], (*up[:-2], up[-1])
    return updated(config, {"unet.down_levels": down, "unet.up_levels": up})


def _warn_of_unused(config: Config, source: Source) -> None:
    """These are not refused, since a run's config.yaml names every setting."""
    for key, is_unused, reason in (
        ("patch_size", config.tokenizer not in FITTED, f"the tokenizer {config.tokenizer}"),
        ("fast_init", config.init_from, "--init-from"),
        ("warmup_steps", config.finetune and config.warmup_steps, "--finetune"),
        ("cache", config.cache and not isinstance(source, IndexedSource), "a stream"),
    ):
        if is_unused and config.is_typed(key):
            warn(f"`{key}` has no effect with {reason}.")
