"""The text conditions: the features of one or two frozen encoders, side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from gencore.data import distinct
from gencore.encoders import TextFeatures, load_text_encoder
from gencore.processes import upload, without_fp16


@dataclass(frozen=True)
class TextRecipe:
    """Stored with every model and cache, so that prompts are read as the captions were."""

    text_encoders: Sequence[str]
    text_length: int = 77
    attend_to_padding: bool = True


class TextReader:
    def __init__(self, recipe: TextRecipe, device: torch.device) -> None:
        options = {"max_length": recipe.text_length, "attend_to_padding": recipe.attend_to_padding}
        self._encoders = [load_text_encoder(n, device, **options) for n in recipe.text_encoders]  # type: ignore[arg-type]
        self.device = device
        self.length = max(encoder.length for encoder in self._encoders)
        self.widths = tuple(features.shape[-1] for features in self([""]))
        """Of the pooled vector, and of a row of the sequence."""

    def __call__(self, captions: Sequence[str]) -> TextFeatures:
        unique, places = distinct(captions)
        with without_fp16(self.device):
            pooled, sequences = zip(*(encoder(unique) for encoder in self._encoders), strict=True)
        padded = [
            functional.pad(rows, (0, 0, 0, self.length - rows.shape[1])) for rows in sequences
        ]
        rows = upload(torch.tensor(places, dtype=torch.int64), self.device)
        return TextFeatures(torch.cat(pooled, dim=1)[rows], torch.cat(padded, dim=2)[rows])
