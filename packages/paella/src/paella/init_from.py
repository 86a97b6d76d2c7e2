"""The settings that an earlier model, or a prepared cache, dictates."""

from dataclasses import fields
from pathlib import Path

from gencore import UserError
from gencore.console import say
from gencore.data import Cache
from gencore.runs import SavedModel
from gencore.settings import updated
from paella.config import Config, UNetConfig
from paella.data.examples import CACHED_TOKENIZER
from paella.data.tokenizer import FITTED, Tokenizer, open_tokenizer


def as_in_model(config: Config, start: SavedModel, tokenizer: Tokenizer | None) -> Config:
    """Typed text settings and image sizes are obeyed. The weights decide the rest."""
    origin, sizes, text = (
        str(config.init_from),
        start.description["sizes"],
        start.description["text"],
    )
    values = {f"unet.{field.name}": sizes[field.name] for field in fields(UNetConfig)}
    values |= {"num_codebook_vectors": sizes["num_labels"], "drop_levels": False}
    if not start.config and config.is_typed("unet.num_heads"):  # the original's files cannot tell
        del values["unet.num_heads"]
    if text["text_encoders"]:
        config = config.with_untyped(text)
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


def as_in_cache(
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
