"""`val_loss`: the training loss on held-out pairs, with their text never dropped."""

import torch
from torch import Tensor

from gencore.data import DataOptions
from gencore.processes import World
from gencore.runs import Run, Validation, ValidationData
from prior.config import Config
from prior.data.pairs import Batch, Pairs, open_pairs
from prior.method.model import PriorModel
from prior.method.objective import prior_loss


def make_validation(run: Run[Config], world: World, pairs: Pairs) -> Validation:
    def examples(pairs: Pairs) -> ValidationData:
        def encode(batch: Batch) -> Batch:
            image, text = map(pairs.space.to_model, pairs.embed(batch))
            return {"image": image, "text": text}

        return ValidationData(pairs.source, pairs.scanning()[0], pairs.keep, encode)

    def open_held_out(data: str | None, options: DataOptions) -> ValidationData:
        keep = run.config.filter
        return examples(open_pairs(data, options, pairs.space, world, keep=keep, split="held_out"))

    return Validation(run, world, examples(pairs), open_held_out, _loss)


def _loss(model: PriorModel, batch: Batch) -> Tensor:
    image = batch["image"]
    t = 1 - torch.rand(len(image), device=image.device)
    return prior_loss(model, image, batch["text"], t, torch.randn_like(image)).loss
