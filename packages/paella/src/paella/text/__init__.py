"""The released path of `paella.data.text`."""

from gencore.encoders import encode_clip_text
from paella.data.text import TextReader, TextRecipe

__all__ = ["TextReader", "TextRecipe", "encode_clip_text"]
