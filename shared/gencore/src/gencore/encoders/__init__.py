"""Frozen text and image encoders by name: open_clip, transformers, or a weight-free demo pair."""

from typing import TYPE_CHECKING

from gencore.lazy import export_lazily

if TYPE_CHECKING:
    from gencore.encoders.base import ImageEncoder, TextEncoder, TextFeatures
    from gencore.encoders.from_open_clip import encode_clip_text
    from gencore.encoders.loading import (
        load_encoder_pair,
        load_image_encoder,
        load_text_encoder,
        share_space,
    )

__all__ = [
    "ImageEncoder",
    "TextEncoder",
    "TextFeatures",
    "encode_clip_text",
    "load_encoder_pair",
    "load_image_encoder",
    "load_text_encoder",
    "share_space",
]

export_lazily(
    __name__,
    {
        "base": ["ImageEncoder", "TextEncoder", "TextFeatures"],
        "from_open_clip": ["encode_clip_text"],
        "loading": ["load_encoder_pair", "load_image_encoder", "load_text_encoder", "share_space"],
    },
)
