"""The conditions that previews and scores draw for, in a model whose condition has an encoder."""

from typing import NamedTuple

import torch
from torch import Tensor

from gencore import UserError
from gencore.data import Source, scan
from gencore.demo import Scenes
from mdt_latent.data.conditions import Conditioner


class Prompts(NamedTuple):
    vectors: Tensor
    """(N, width), on the CPU."""
    captions: list[str]
    """A sample's name where it has no caption."""

    def cycled(self, places: range) -> "Prompts":
        rows = [place % len(self.captions) for place in places]
        return Prompts(self.vectors[rows], [self.captions[row] for row in rows])


def read_prompts(source: Source, conditioner: Conditioner, limit: int) -> Prompts:
    """Of samples from all over `source`. Every rank gets the same ones."""
    vectors, captions = [], []
    for batch in scan(source, conditioner.condition.row, batch_size=32, limit=limit):
        vectors.append(conditioner(batch).cpu())  # type: ignore[union-attr]
        captions += [text or key for text, key in zip(batch["caption"], batch["key"], strict=True)]
    if not captions:
        raise UserError(f"{source.name} has no usable sample to take conditions from.")
    return Prompts(torch.cat(vectors), captions)


def demo_prompts(conditioner: Conditioner, count: int) -> tuple[Prompts, Prompts]:
    """Of fresh scenes, and of scenes whose captions training never saw."""
    held_out, unseen = Scenes(split="held_out", count=count), Scenes(split="unseen", count=72)
    return read_prompts(held_out, conditioner, count), read_prompts(unseen, conditioner, count)
