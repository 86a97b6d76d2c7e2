"""Pictures during training, and for the demo its scores."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict

import torch
from torch import Tensor

from gencore import UserError
from gencore.data import Cache, Source, scan
from gencore.demo import Scenes, oracle_accuracy
from gencore.processes import World
from gencore.runs import Log
from paella.data.examples import Examples, open_captioned, pixels
from paella.method.sampler import sample_tokens
from paella.method.unet import DenoiseUNet
from paella.pipeline import seeded

_ROWS = 10
_BATCH = 16


class Preview:
    """The same training examples and prompts each time, so that pictures can be compared."""

    def __init__(self, examples: Examples, world: World) -> None:
        self._examples, self._device = examples, world.device
        self._captions: list[str] = []
        if not (world.is_main and examples.config.sample_every):
            return
        alone, source = world.alone(), _with_images(examples)
        size, keep = examples.config.image_size, examples.keep
        transform = (
            examples.transform(training=False) if isinstance(source, Cache) else pixels(size)
        )
        batch = next(scan(source, transform, alone, batch_size=_ROWS, keep=keep, limit=_ROWS))
        self._captions = batch["caption"]
        self._columns = {"original": batch["image"] / 255} if "image" in batch else {}
        self._columns["reconstruction"] = examples.tokenizer.decode(examples.encode(batch)[0])

    def show(self, model: DenoiseUNet, step: int, log: Log) -> None:
        if not self._captions:
            return
        config = self._examples.config
        columns = {"sample": self._draw(model, self._captions), **self._columns}
        log.table(step, "examples", self._captions, columns)
        if config.log_captions and config.prompts:
            log.table(
                step, "prompts", config.prompts, {"sample": self._draw(model, config.prompts)}
            )
        if config.data is None:
            for name, split in (
                ("oracle_accuracy", "held_out"),
                ("oracle_accuracy_unseen", "unseen"),
            ):
                captions = demo_captions(split, 72)
                log.scores({name: oracle_accuracy(self._draw(model, captions), captions=captions)})

    def _draw(self, model: DenoiseUNet, captions: Sequence[str]) -> Tensor:
        examples = self._examples
        side = examples.config.image_size // examples.tokenizer.stride
        options = {**asdict(examples.config.sampling), "generator": seeded(0, self._device)}
        images = []
        for start in range(0, len(captions), _BATCH):
            text = examples.read_text(captions[start : start + _BATCH])
            tokens = sample_tokens(model, *text, size=(side, side), **options)
            images.append(examples.tokenizer.decode(tokens))
        return torch.cat(images)


def demo_captions(split: str, count: int) -> list[str]:
    scenes = Scenes(split=split, count=count)  # type: ignore[arg-type]
    return [scenes[index].captions[0] for index in range(count)]


def _with_images(examples: Examples) -> Source:
    """A cache holds no pixels, so originals come from its origin while that is within reach."""
    source, config = examples.source, examples.config
    if isinstance(source, Cache) and os.path.exists(source.origin):
        with suppress(UserError):
            return open_captioned(source.origin, config.source, config.image_size)
    return source
