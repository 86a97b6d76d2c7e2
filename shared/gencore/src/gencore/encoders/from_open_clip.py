"""The towers of open_clip models (https://github.com/mlfoundations/open_clip)."""

from pathlib import Path
from typing import Any

import torch

from gencore.encoders.base import (
    Device,
    ImageEncoder,
    TextEncoder,
    TextFeatures,
    Tokens,
    check_size,
)
from gencore.errors import UserError
from gencore.hub import fetching, require, split_revision
from gencore.processes import upload

PREFIX = "open_clip:"


@torch.no_grad()
def encode_clip_text(clip: Any, token_ids: torch.Tensor) -> TextFeatures:
    """An open_clip model's projected text embedding and its last per-token states, in one pass."""
    if hasattr(clip, "text") and not hasattr(clip.text, "output_tokens"):
        states = []  # MaMMUT's decoder gives out only the embedding.
        with clip.text.ln_final.register_forward_hook(lambda *call: states.append(call[-1])):
            return TextFeatures(clip.encode_text(token_ids, normalize=False), states[0])
    if hasattr(clip, "text"):  # SigLIP, CoCa and others keep their text tower as a module
        before, clip.text.output_tokens = clip.text.output_tokens, True
        try:
            return TextFeatures(*clip.text(token_ids))
        finally:
            clip.text.output_tokens = before

    from open_clip.transformer import text_global_pool

    length = token_ids.shape[1]
    mask = None if clip.attn_mask is None else clip.attn_mask[:length, :length]
    tokens = clip.token_embedding(token_ids) + clip.positional_embedding[:length]
    sequence = clip.ln_final(clip.transformer(tokens, attn_mask=mask))
    end_id = getattr(clip, "text_eos_id", None)
    pooled = text_global_pool(sequence, token_ids, clip.text_pool_type, eos_token_id=end_id)
    if isinstance(clip.text_projection, torch.nn.Linear):
        pooled = clip.text_projection(pooled)
    elif clip.text_projection is not None:
        pooled = pooled @ clip.text_projection
    return TextFeatures(pooled, sequence)


def load_model(name: str, what: str, image_size: int | None = None) -> Any:
    """The whole model, frozen, on the CPU."""
    open_clip = require("open_clip", "open_clip_torch")
    with fetching(name, what):
        architecture, weights = _split(name)
        tag = _published_weights(open_clip, name, architecture, weights) if weights else {}
        clip = open_clip.create_model(
            architecture,
            weights,
            require_pretrained=True,
            pretrained_text=False,
            # OpenAI's weights need this activation, which the plain architecture names lack.
            force_quick_gelu=tag.get("quick_gelu", False),
            force_image_size=image_size,
        )
    return clip.eval().requires_grad_(False)


def text_encoder(name: str, clip: Any, device: Device, max_length: int | None) -> TextEncoder:
    """Takes `clip` over and drops its image tower."""
    del clip.visual
    clip.to(device)
    # Under a causal mask, what follows the end token cannot change the embedding.
    causal = getattr(clip, "attn_mask", None) is not None and clip.text_pool_type == "argmax"

    def tokenize(captions: list[str]) -> list[Tokens]:
        unknown = getattr(getattr(tokenizer, "tokenizer", None), "unk_token_id", None)
        rows = tokenizer(captions, context_length=2 * tokenizer.context_length).tolist()
        unpadded = ([token for token in row if token != row[-1]] for row in rows)
        return [[None if token == unknown else token for token in row] for row in unpadded]

    def encode(captions: list[str], length: int, pad: bool) -> TextFeatures:
        ids = tokenizer(captions, context_length=length if causal else None)
        if causal and not pad:
            ids = ids[:, : int(ids.argmax(1).max()) + 1]
        return encode_clip_text(clip, upload(ids, device))

    with fetching(name, "text encoder"):
        tokenizer = require("open_clip", "open_clip_torch").get_tokenizer(_split(name)[0])
        limit = clip.context_length if causal else tokenizer.context_length
        return TextEncoder(name, encode, tokenize, max_length, limit)


def image_encoder(name: str, clip: Any, device: Device) -> ImageEncoder:
    """Holds on to the image tower alone."""
    tower = clip.visual.to(device)
    settings = tower.preprocess_cfg
    size = settings["size"] if isinstance(settings["size"], int) else min(settings["size"])
    check_size(name, size, getattr(tower, "patch_size", [None])[0])

    def encode(pixels: torch.Tensor) -> torch.Tensor:
        output = tower(pixels)
        return output[0] if isinstance(output, tuple) else output  # CoCa adds its tokens

    with fetching(name, f"image encoder (at {size} px)"):
        return ImageEncoder(
            name,
            encode,
            device,
            size=size,
            mean=settings["mean"],
            deviation=settings["std"],
            squashes=settings.get("resize_mode") == "squash",
        )


def _split(name: str) -> tuple[str, str | None]:
    """open_clip's `model_name` and `pretrained`."""
    model = name.removeprefix(PREFIX)
    if model.startswith("hf-hub:") and "@" in model:  # open_clip itself takes no revision.
        from huggingface_hub import snapshot_download

        repository, revision = split_revision(model.removeprefix("hf-hub:"))
        wanted = ["open_clip*", "*token*", "*vocab*", "merges.txt", "*.model", "config.json"]
        folder = snapshot_download(repository, revision=revision, allow_patterns=wanted)
        return f"local-dir:{folder}", None
    if model.startswith(("hf-hub:", "local-dir:")):
        return model.replace("local-dir:~", f"local-dir:{Path.home()}"), None
    architecture, _, weights = model.partition("/")
    if not weights:
        raise UserError(
            f"{name!r} names no weights. Write open_clip:ARCHITECTURE/WEIGHTS, "
            "as in open_clip:ViT-H-14/laion2b_s32b_b79k."
        )
    return architecture, str(Path(weights).expanduser())


def _published_weights(open_clip: Any, name: str, architecture: str, weights: str) -> dict:
    """open_clip's record of a tag; empty for a file."""
    if open_clip.get_model_config(architecture) is None:
        raise UserError(
            f"Cannot load {name!r}: open_clip has no architecture {architecture!r}. "
            "`open_clip.list_pretrained()` lists the architectures and their weights."
        )
    tag = open_clip.get_pretrained_cfg(architecture, weights)
    if not tag and not Path(weights).is_file():
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(architecture)) or "none"
        raise UserError(
            f"Cannot load {name!r}: {weights!r} is neither a file nor published weights of "
            f"{architecture}. Give a file's path, or one of its tags: {tags}."
        )
    return tag
