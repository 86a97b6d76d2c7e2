"""`--condition` and its encoder, as the settings and the data decide them."""

from collections.abc import Mapping
from typing import Any

from gencore import UserError
from gencore.data import Source
from gencore.processes import World
from mdt_latent.config import Config
from mdt_latent.data.conditions import (
    CAPTION,
    EMBEDDING,
    VECTORS,
    Condition,
    Conditioner,
    encoder_name,
)
from mdt_latent.data.infer_shapes import count_classes
from mdt_latent.presets import ENCODERS

_NEEDS = {"text_encoder": CAPTION, "image_encoder": EMBEDDING, "image_encoder_size": EMBEDDING}


def choose_conditioner(
    config: Config, source: Source | None, recipe: Mapping[str, Any], world: World
) -> Conditioner:
    """`source` None is the demo. `recipe` is that of prepared shards, which may hold vectors."""
    prepared = Condition(**recipe["condition"]) if "condition" in recipe else None
    kind = prepared.kind if prepared and config.condition == "auto" else config.condition
    for key, needs in _NEEDS.items():
        if getattr(config, key) is not None and kind != needs:
            raise UserError(f"--{key.replace('_', '-')} needs --condition {needs}.")
    if kind not in (CAPTION, EMBEDDING):
        return Conditioner(Condition("none" if kind == "none" else "class"), world.device)

    name, size = config.text_encoder or config.image_encoder, config.image_encoder_size
    if source is not None and (prepared or VECTORS in source.fields):
        asked = Condition(kind, name and encoder_name(name), image_size=size)
        return Conditioner(_as_prepared(prepared, asked, source), world.device)
    if source is not None:
        _require_input(kind, source)
    name = name or ("demo" if config.demo_encoders else ENCODERS[kind])
    return Conditioner.with_encoder(kind, name, size, world.device)


def classes_for(
    condition: Condition, config: Config, source: Source, names: int, known: int, world: World
) -> int:
    """The rows of the model's table of classes. `known` is what prepared shards say."""
    if condition.kind != "class":
        if config.num_classes and config.is_typed("num_classes"):
            raise UserError(
                f"--condition {condition.kind} has no classes. Leave out --num-classes."
            )
        return 0
    wanted = config.num_classes if config.num_classes is not None else known or None
    if config.condition == "class" and wanted == 0:
        raise UserError("--num-classes 0 leaves --condition class no classes. Leave out one.")
    return count_classes(source, names, wanted, world, required=config.condition == "class")


def _as_prepared(prepared: Condition | None, asked: Condition, source: Source) -> Condition:
    if prepared is None:
        raise UserError(
            f"{source.name} holds encoded conditions, but no latents.json to name their encoder. "
            "Copy that file beside the shards."
        )
    for key in ("kind", "encoder", "image_size"):
        if getattr(asked, key) not in (None, getattr(prepared, key)):
            raise UserError(
                f"{source.name} was prepared for the condition {prepared.kind} with the encoder "
                f"{prepared.encoder}, and its {key} is {getattr(prepared, key)}, not "
                f"{getattr(asked, key)}. Leave out that setting, or prepare the data again."
            )
    return prepared


def _require_input(kind: str, source: Source) -> None:
    if kind == EMBEDDING and "image" not in source.fields:
        raise UserError(
            f"{source.name} holds no images to embed. Prepare the images with mdt-latent-prepare "
            "--condition image-embedding."
        )
    if kind == CAPTION and "caption" not in source.fields:
        raise UserError(
            f"{source.name} has no captions. Put a .txt beside each image, name their column with "
            "--source.caption-column, or use --condition image-embedding, which needs none."
            + (source.inventory.way_to_unread() if source.inventory else "")
        )
