"""What a run starts from: its data, its frozen parts, and a U-Net that fits them."""

from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from gencore import UserError
from gencore.console import say
from gencore.data import Cache
from gencore.layers import swap_in_cpu_kernels
from gencore.processes import World
from gencore.runs import Run, SavedModel, load_weights
from gencore.settings.schema import to_plain, updated
from paella.config import Config, UNetConfig
from paella.data.examples import CACHED_TOKENIZER, Examples, new_tokenizer, open_captioned
from paella.data.text import TextReader
from paella.data.tokenizer import Tokenizer, open_tokenizer
from paella.method.unet import DenoiseUNet
from paella.pipeline import read_paella, require_text_widths, text_recipe, unet_weights


def model_and_examples(run: Run[Config], world: World) -> tuple[DenoiseUNet, Examples]:
    """`examples.config` has the settings that came from `init_from` or from a cache filled in."""
    config = run.config
    if config.data is None and config.preset != "demo":
        raise UserError(f"The preset {config.preset} needs --data. Without data, use the demo.")
    start, tokenizer = None, None
    if run.saved_description is not None:
        tokenizer = Tokenizer(**run.saved_description["tokenizer"])
        tokenizer.network.load_state_dict(run.saved_part("tokenizer"))
    elif config.init_from:
        start = read_paella(config.init_from)
        tokenizer = Tokenizer.from_saved(start, config.init_from)
        config = _as_in_model(config, start)

    source = open_captioned(config.data, config.source, config.image_size)
    if isinstance(source, Cache):
        config, tokenizer = _as_in_cache(config, source, tokenizer)
    read_text = TextReader(text_recipe(config), world.device)
    if start is not None:
        require_text_widths(start.description["sizes"], read_text)
    tokenizer = (tokenizer or new_tokenizer(config, source)).to(world.device)
    examples = Examples(source, tokenizer, read_text, config)
    examples.config = replace(config, num_codebook_vectors=tokenizer.vocabulary)

    world.seed(config.seed)
    c_clip, context_dim = read_text.widths
    model = DenoiseUNet(
        tokenizer.vocabulary, c_clip=c_clip, context_dim=context_dim, **asdict(config.unet)
    )
    model.require_grid(config.image_size, config.image_size, tokenizer.stride)
    if start is not None:
        load_weights(model, unet_weights(start), str(config.init_from))
    elif config.fast_init:
        model.start_fast()
    if world.kind == "cpu":
        swap_in_cpu_kernels(model)
    say(f"{sum(p.numel() for p in model.parameters()):,} parameters.")
    return model.to(world.device), examples


def _as_in_model(config: Config, start: SavedModel) -> Config:
    sizes, text = start.description["sizes"], start.description["text"]
    changes = {"unet": {field.name: sizes[field.name] for field in fields(UNetConfig)}}
    changes["num_codebook_vectors"] = sizes["num_labels"]
    if text["text_encoders"]:
        changes |= {k: v for k, v in text.items() if k not in _chosen(config)}
    if start.description["tokenizer"] is not None:
        changes |= {k: start.config[k] for k in ("tokenizer", "patch_size") if k in start.config}
    elif config.tokenizer == "patches":
        raise UserError(
            f"{config.init_from} does not hold its tokenizer, and a new codebook would not match "
            "its tokens. Give --tokenizer rudalle, or the tokenizer's file."
        )
    say(f"Starting from {config.init_from}, with its sizes and the frozen parts that it records.")
    return updated(config, changes)


def _as_in_cache(
    config: Config, cache: Cache, tokenizer: Tokenizer | None
) -> tuple[Config, Tokenizer]:
    """A cache brings its own encoding. What was chosen otherwise, or a model's own, must agree."""
    cache.require(**_chosen(config))
    if tokenizer is None:
        file = Path(cache.name, CACHED_TOKENIZER)
        if not file.exists():
            raise UserError(f"{cache.name} lacks its tokenizer. Run its paella-prepare again.")
        tokenizer = open_tokenizer(str(file))
    cache.require(tokenizer_weights=tokenizer.fingerprint())
    return updated(config, {key: cache.recipe[key] for key in Config.ENCODING}), tokenizer


def _chosen(config: Config) -> dict[str, Any]:
    """The settings of the encoding that differ from the preset's."""
    preset, now = to_plain(Config.from_layers({"preset": config.preset})), to_plain(config)
    return {key: now[key] for key in Config.ENCODING if now[key] != preset[key]}
