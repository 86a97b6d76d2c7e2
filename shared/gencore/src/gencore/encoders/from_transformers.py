"""Text and image models of Hugging Face's transformers, by name or from a folder."""

import inspect
from pathlib import Path
from typing import Any

import torch

from gencore.encoders.base import (
    MARK,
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

_USUAL_LIMIT = 512  # tokens, for a model without a table of positions
_T5_FAMILY = ("t5", "mt5", "umt5")
_EXAMPLES = {"text": "sentence-transformers/all-MiniLM-L6-v2", "image": "facebook/dinov2-small"}
_INPUTS = {"text": "input_ids", "image": "pixel_values"}


def has_two_towers(name: str) -> bool:
    return _is_dual(_load_config(name, "encoder"))


def load_model(name: str, modality: str) -> Any:
    """The frozen model on the CPU, which must be able to read "text" or "image"."""
    transformers = _transformers()
    what = f"{modality} encoder"
    config = _load_config(name, what)
    with fetching(name, what):
        architecture = _architecture(transformers, config)
        if _INPUTS[modality] not in inspect.signature(architecture.forward).parameters:
            raise UserError(
                f"{name!r} is a {config.model_type} model, which cannot serve as the {what}. "
                f"Name one that can, such as {_EXAMPLES[modality]}."
            )
        model, report = architecture.from_pretrained(
            **_location(name), dtype=torch.float32, weights_only=True, output_loading_info=True
        )
    # BERT's and ViT's pooling layers are often left out of checkpoints, and are not used here.
    missing = sorted(key for key in report["missing_keys"] if not key.startswith("pooler."))
    if missing:
        raise UserError(
            f"The {what} {name!r} lacks {len(missing)} of its weights, such as {missing[0]}, "
            "which would be random. Use a complete checkpoint."
        )
    if any(key.startswith("pooler.") for key, _ in model.named_parameters()):
        model.pooler = None
    return model.eval().requires_grad_(False)


def text_encoder(
    name: str, model: Any, device: Device, max_length: int | None, attend_to_padding: bool
) -> TextEncoder:
    """Holds on to the text tower alone."""
    kind = model.config.model_type
    own_pooling = hasattr(model, "text_model") or kind.startswith(("clip", "siglip"))
    tower = getattr(model, "text_model", model)
    tower = (tower.get_encoder() if hasattr(tower, "decoder") else tower).to(device)
    projection = (getattr(model, "text_projection", None) or torch.nn.Identity()).to(device)
    with fetching(name, "text encoder"):
        tokenizer = _load_tokenizer(name)
    positions = getattr(tower.config, "max_position_embeddings", max(max_length or 0, _USUAL_LIMIT))
    limit = min(positions, tokenizer.model_max_length)
    if is_siglip := kind.startswith("siglip"):  # It was trained on full, unmasked rows.
        limit, attend_to_padding = positions, True

    def tokenize(captions: list[str]) -> list[Tokens]:
        marks: Tokens = [MARK] * tokenizer.num_special_tokens_to_add()
        rows = tokenizer(captions, add_special_tokens=False, verbose=False)["input_ids"]
        unknown = tokenizer.unk_token_id
        return [marks + [None if token == unknown else token for token in row] for row in rows]

    def encode(captions: list[str], length: int, pad: bool) -> TextFeatures:
        length = limit if is_siglip else length
        batch = tokenizer(
            captions, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
        )
        ids = batch["input_ids"]
        mask = torch.ones_like(ids) if attend_to_padding else batch["attention_mask"]
        mask[:, 0] = 1  # Some tokenizers give an empty caption no token at all.
        used = length if pad else int(mask.sum(1).max())
        ids, mask = upload(ids[:, :used], device), upload(mask[:, :used], device)
        output = tower(input_ids=ids, attention_mask=None if attend_to_padding else mask)
        sequence = output.last_hidden_state
        if own_pooling:
            return TextFeatures(projection(output.pooler_output), sequence)
        return TextFeatures((sequence * mask[..., None]).sum(1) / mask.sum(1, True), sequence)

    with fetching(name, "text encoder"):
        return TextEncoder(name, encode, tokenize, max_length, limit)


def image_encoder(name: str, model: Any, device: Device, size: int | None) -> ImageEncoder:
    """Holds on to the image tower alone."""
    tower = getattr(model, "vision_model", model).to(device)
    projection = (getattr(model, "visual_projection", None) or torch.nn.Identity()).to(device)
    with fetching(name, "image encoder"):
        own_size, settings = _preprocessing(name)
    options: dict[str, Any] = {}
    if is_mae := tower.config.model_type == "vit_mae":
        tower.config.mask_ratio = 0.0
    if size not in (None, own_size):
        check_size(name, size or own_size, getattr(tower.config, "patch_size", None))
        if "interpolate_pos_encoding" in inspect.signature(tower.forward).parameters:
            options["interpolate_pos_encoding"] = True

    def encode(pixels: torch.Tensor) -> torch.Tensor:
        if is_mae:  # It sorts the patches by this noise, which it would draw at random.
            count = (pixels.shape[-1] // tower.config.patch_size) ** 2
            options["noise"] = torch.arange(count, device=pixels.device).expand(len(pixels), -1)
        output = tower(pixel_values=pixels, **options)
        pooled = getattr(output, "pooler_output", None)
        return projection(output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1))

    size = size or own_size
    with fetching(name, "image encoder"):
        try:
            return ImageEncoder(name, encode, device, size=size, **settings)
        except (RuntimeError, ValueError, AssertionError) as error:
            if size == own_size:
                raise
            raise UserError(
                f"The image encoder {name!r} cannot take a size of {size}. Use its own, {own_size}."
            ) from error


def _transformers() -> Any:
    return require("transformers", "transformers")


def _location(name: str) -> dict[str, str]:
    """The arguments by which `from_pretrained` finds a folder, or NAME[@REVISION] on the Hub."""
    place, revision = split_revision(name)
    place = str(Path(place).expanduser()) if place.startswith("~") else place
    return {"pretrained_model_name_or_path": place, "revision": revision or "main"}


def _load_config(name: str, what: str) -> Any:
    transformers = _transformers()
    with fetching(name, what):
        if name.startswith(("/", ".", "~")) and not Path(name).expanduser().is_dir():
            raise FileNotFoundError("there is no such folder")
        return transformers.AutoConfig.from_pretrained(**_location(name), trust_remote_code=False)


def _is_dual(config: Any) -> bool:
    return hasattr(config, "text_config") and hasattr(config, "vision_config")


def _architecture(transformers: Any, config: Any) -> Any:
    saved_as = (config.architectures or [""])[0]
    if saved_as.endswith("WithProjection"):  # one tower of a CLIP model
        return getattr(transformers, saved_as)
    if config.model_type in _T5_FAMILY:
        return transformers.MODEL_FOR_TEXT_ENCODING_MAPPING[type(config)]
    return transformers.MODEL_MAPPING[type(config)]


def _load_tokenizer(name: str) -> Any:
    tokenizer = _transformers().AutoTokenizer.from_pretrained(
        **_location(name), trust_remote_code=False, padding_side="right"
    )
    # Without its files, a tokenizer is quietly built empty and reads every word as unknown.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise FileNotFoundError("its tokenizer's files are missing")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    return tokenizer


def _preprocessing(name: str) -> tuple[int, dict[str, Any]]:
    """The input side that the model was trained with, and the rest of `ImageEncoder`'s settings."""
    processor = _transformers().AutoImageProcessor.from_pretrained(
        **_location(name), trust_remote_code=False
    )
    if timm := getattr(processor, "data_config", None):
        settings = {"mean": timm["mean"], "deviation": timm["std"]}
        return timm["input_size"][-1], settings | {"squashes": timm.get("crop_mode") == "squash"}
    crops = getattr(processor, "do_center_crop", False)
    box = processor.crop_size if crops else processor.size
    settings = {"squashes": not crops and bool(box.get("height"))}
    if processor.do_normalize:
        settings |= {"mean": processor.image_mean, "deviation": processor.image_std}
    return box.get("height") or box.get("shortest_edge"), settings
