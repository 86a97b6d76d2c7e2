"""`val_loss`: the training loss on held-out examples, with their text never dropped."""

from dataclasses import replace

import torch
from torch import Tensor

from gencore.data import Cache, DataOptions
from gencore.processes import World
from gencore.runs import Run, Validation, ValidationData
from paella.config import Config
from paella.data.examples import Batch, Examples, open_captioned
from paella.method.objective import denoising_loss
from paella.method.unet import DenoiseUNet


def make_validation(run: Run[Config], world: World, training: Examples) -> Validation:
    config = training.config

    def encoded(examples: Examples) -> ValidationData:
        def encode(batch: Batch) -> Batch:
            tokens, text = examples.encode(batch)
            return {"tokens": tokens, **text._asdict()}

        transform = examples.transform(training=False)
        return ValidationData(examples.source, transform, examples.keep, encode)

    def open_held_out(data: str | None, options: DataOptions) -> ValidationData:
        blank = config.text_dropout == 1
        source = open_captioned(data, options, config.image_size, "held_out", blank_captions=blank)
        if isinstance(source, Cache) and data == config.val_data:
            same = {key: getattr(config, key) for key in ("image_size", "text_encoders")}
            source.require(**same, tokenizer_weights=training.tokenizer.fingerprint())
        return encoded(replace(training, source=source))

    def loss(model: DenoiseUNet, batch: Batch) -> Tensor:
        tokens, text = batch["tokens"], (batch["pooled"], batch["sequence"])
        r = torch.rand(len(tokens), device=tokens.device)
        uniform = torch.rand(tokens.shape, device=tokens.device)
        noise = torch.randint_like(tokens, training.tokenizer.vocabulary)
        return denoising_loss(
            model, tokens, *text, r, uniform, noise, None, config.label_smoothing
        ).loss

    return Validation(run, world, encoded(training), open_held_out, loss)
