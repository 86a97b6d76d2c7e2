"""The text conditions: the features of one or two frozen encoders, side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch.nn import functional

from gencore.data import distinct
from gencore.encoders import TextFeatures, load_text_encoder
from gencore.encoders import encode_clip_text as encode_clip_text  # published by this package
from gencore.processes import upload, without_fp16

NO_TEXT = ("none",)
"""The `text_encoders` of an unconditional model, whose features are single zeros."""


@dataclass(frozen=True)
class TextRecipe:
    """Stored with every model and cache, so that prompts are read as the captions were."""

    text_encoders: Sequence[str]
    text_length: int = 77
    attend_to_padding: bool = True


class TextReader:
    def __init__(self, recipe: TextRecipe, device: torch.device) -> None:
        options = {"max_length": recipe.text_length, "attend_to_padding": recipe.attend_to_padding}
        names = () if tuple(recipe.text_encoders) == NO_TEXT else recipe.text_encoders
        self._encoders = [load_text_encoder(name, device, **options) for name in names]  # type: ignore[arg-type]
        self.device = device
        self.length = max((encoder.length for encoder in self._encoders), default=1)
        # In a folder of classes, batch after batch has the same caption.
        self._encode = lru_cache(maxsize=1)(self._encode_distinct)
        self.widths = tuple(features.shape[-1] for features in self([""]))
        """Of the pooled vector, and of a row of the sequence."""

    def __call__(self, captions: Sequence[str]) -> TextFeatures:
        unique, places = distinct(captions)
        rows = upload(torch.tensor(places, dtype=torch.int64), self.device)
        pooled, sequence = self._encode(tuple(unique), torch.is_autocast_enabled(self.device.type))
        return TextFeatures(pooled[rows], sequence[rows])

    def _encode_distinct(self, captions: Sequence[str], _in_autocast: bool) -> TextFeatures:
        if not self._encoders:
            zeros = torch.zeros(len(captions), 1, device=self.device)
            return TextFeatures(zeros, zeros[:, None])
        with without_fp16(self.device):
            pooled, sequences = zip(*(encoder(captions) for encoder in self._encoders), strict=True)
        padded = [
            functional.pad(rows, (0, 0, 0, self.length - rows.shape[1])) for rows in sequences
        ]
        return TextFeatures(torch.cat(pooled, dim=1), torch.cat(padded, dim=2))
