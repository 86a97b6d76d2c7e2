"""Pictures and scores during training."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from gencore import UserError
from gencore.console import warn
from gencore.data import DataOptions
from gencore.pictures import grid
from gencore.processes import World
from gencore.runs import Log
from mdt_latent.config import Config
from mdt_latent.data.codecs import Codec, load_codec
from mdt_latent.data.open import TrainingData
from mdt_latent.scores.evaluator import Evaluator, open_reference, scale_name
from mdt_latent.scores.generator import ImageGenerator, Network
from mdt_latent.scores.prompts import demo_prompts, read_prompts

_ROWS, _COLUMNS = 10, 6


class Monitor:
    """Loads the codec, the feature network and the reference now, not hours into the run."""

    def __init__(
        self, model: Network, data: TrainingData, config: Config, world: World, folder: Path
    ) -> None:
        self._config, self._folder = config, folder
        self._scales = config.eval.scales() if model.num_classes or model.condition_width else [1.0]
        is_demo, reference = config.data is None, None
        if config.eval.every:
            own = config.eval.reference is None and data.images == config.data
            reference = open_reference(
                config.eval.reference or data.images,
                replace(config.source, max_samples=None) if own else DataOptions(),
                is_demo=is_demo,
                image_size=data.input_size * (data.codec.factor if data.codec else 1),
                flag="--eval.reference or dataset.ref_path=, or turn it off with --eval.every 0",
            )
        codec = _codec(data, config, world) if config.sample_every or config.eval.every else None
        self._generator = ImageGenerator(data.space, codec, config.eval, world)
        self._shown = prompts = unseen = None
        if model.condition_width and (config.sample_every or config.eval.every):
            self._shown = read_prompts(data.source, data.conditioner, _ROWS)
            if is_demo:
                prompts, unseen = demo_prompts(data.conditioner, config.eval.num_samples)
            elif config.eval.every:
                prompts = read_prompts(data.source, data.conditioner, config.eval.num_samples)
        evaluator = partial(Evaluator, self._generator, model, prompts=prompts)
        self._oracle = evaluator(None, oracle=True, unseen=unseen) if is_demo else None
        self._distances = evaluator(reference, cache_dir=folder / "cache")

    def show(self, model: Network, step: int, log: Log) -> None:
        """For each scale a grid with a class or a prompt in each row, and the demo's score."""
        generator, (labels, names) = self._generator, self._rows(model)
        for scale in self._scales:
            if generator.world.is_main:
                batches = generator.batches(model, range(len(labels)), labels, scale)
                images = torch.cat([batch.images for batch in batches])
                picture = grid(images, columns=_COLUMNS, row_labels=names)
                log.picture(step, picture, scale_name(scale))
            if self._oracle:
                log.scores(self._oracle.score(model, scale)[0])
        generator.world.barrier()  # FSDP's next gather would time out behind a slow grid

    def _rows(self, model: Network) -> tuple[Sequence[int] | Tensor, list[str]]:
        """The labels of all pictures in a grid, and the names of its rows."""
        if self._shown:
            return self._shown.vectors.repeat_interleave(_COLUMNS, dim=0), self._shown.captions
        space = self._generator.space
        count = len(space.classes) or model.num_classes
        rows = min(count, _ROWS) or _COLUMNS
        classes = [row * count // rows for row in range(rows)]
        names = [space.class_name(label) for label in classes] if count else []
        return [label for label in classes for _ in range(_COLUMNS)], names

    def evaluate(self, model: Network, step: int, log: Log) -> None:
        for scale in self._scales:
            name = scale_name(scale)
            folder = self._folder / "fid" / f"step-{step:08d}-{name}"
            keeps_images = self._config.eval.save_images
            scores, picture = self._distances.score(model, scale, folder if keeps_images else None)
            log.scores(scores)
            if self._config.sample_every:
                log.picture(step, picture, f"fid-{name}")


def _codec(data: TrainingData, config: Config, world: World) -> Codec | None:
    """A codec that was only assumed, and that only pictures need, may be missing."""
    try:
        if data.space.codec is None:
            raise UserError(f"{config.data} does not record its codec. Name it with --codec.")
        return data.codec or load_codec(data.space.codec, world.device, data.in_channels)
    except UserError as error:
        if config.codec or config.eval.every:
            way_out = "To train without it, give --sample-every 0 --eval.every 0."
            raise UserError(f"{error} {way_out}") from None
        warn(f"{error} Until then, pictures show the first channels of the latents.")
        return None
