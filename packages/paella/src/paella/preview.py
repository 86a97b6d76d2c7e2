"""Pictures during training, and for the demo its scores."""

import os
from contextlib import suppress
from typing import Any

from gencore import UserError
from gencore.data import Cache, Source, scan
from gencore.demo import Scenes, oracle_accuracy
from gencore.pictures import grid
from gencore.processes import World
from gencore.runs import Log
from paella.data.examples import Examples, open_captioned, pixels
from paella.method.unet import DenoiseUNet
from paella.pipeline import Pipeline, describe

_ROWS = 10


class Preview:
    """The same training examples and prompts each time, so that pictures can be compared."""

    def __init__(self, examples: Examples, world: World) -> None:
        self._examples = examples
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
        config, tokenizer = self._examples.config, self._examples.tokenizer
        about = describe(model, tokenizer, config)
        paella = Pipeline(model, about, tokenizer, self._examples.read_text)

        def table(name: str, captions: Any, **columns: Any) -> None:
            asked = [None] * len(captions) if paella.is_unconditional else captions
            samples, is_data = paella.generate(asked) / 255, name == "examples"
            log.table(step, name, captions, {"sample": samples, **columns}, has_data=is_data)
            if is_data and config.data is not None:  # these alone may be shared
                log.picture(step, grid(samples))

        table("examples", self._captions, **self._columns)
        if config.log_captions and config.prompts:
            table("prompts", config.prompts)
        if config.data is None:
            seen, unseen = (demo_accuracy(paella, split, 72) for split in ("held_out", "unseen"))
            log.scores({"oracle_accuracy": seen, "oracle_accuracy_unseen": unseen})


def demo_accuracy(paella: Pipeline, split: Any, count: int, **options: Any) -> float:
    """The oracle's verdict on pictures for the captions of the demo's `split`."""
    scenes = Scenes(split=split, count=count)
    captions = [scenes[index].captions[0] for index in range(count)]
    asked = [None] * count if paella.is_unconditional else captions
    return oracle_accuracy(paella.generate(asked, floats=True, **options), captions=captions)


def _with_images(examples: Examples) -> Source:
    """A cache holds no pixels, so originals come from its origin while that is within reach."""
    source, config = examples.source, examples.config
    if isinstance(source, Cache) and os.path.exists(source.origin):
        with suppress(UserError):
            return open_captioned(source.origin, config.source, config.image_size)
    return source
