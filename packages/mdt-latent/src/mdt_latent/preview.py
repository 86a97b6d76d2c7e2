"""Pictures and scores during training."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from gencore import UserError
from gencore.console import warn
from gencore.data import DataOptions, Source
from gencore.pictures import grid, with_channels
from gencore.processes import World
from gencore.runs import Run, Validation
from gencore.settings import sides
from gencore.training import EMA
from mdt_latent.config import MOST_SHOWN, Config
from mdt_latent.data.codecs import LAPTOP_FLOPS, Codec, load_codec
from mdt_latent.data.open import TrainingData
from mdt_latent.data.pairs import PARTNER
from mdt_latent.evaluate import (
    Evaluator,
    Prompts,
    demo_prompts,
    read_prompts,
    real_images,
    scale_name,
)
from mdt_latent.pipeline import Network, Pipeline

_ROWS, _COLUMNS, _PAIRS = 10, 6, 8
_SECONDS_OF_DECODING = 15
_ACCELERATOR_FLOPS = 1e13  # a first guess, which the budget corrects at the first preview


class Monitor:
    """Loads the codec, the feature network and the reference now, not hours into the run."""

    def __init__(
        self, model: Network, data: TrainingData, run: Run[Config], validation: Validation
    ) -> None:
        config, world = run.config, run.world
        self._run, self._config, self._data = run, config, data
        is_guided = data.condition.can_guide(model.num_classes)
        self._scales = config.eval.scales() if is_guided else [1.0]
        is_demo, is_drawn = config.data is None, config.sample_every or config.eval.every
        reference = _reference(data, config) if config.eval.every else None
        self.codec = _codec(data, config, world) if is_drawn else None
        pipeline = self._pipeline(model)
        self._shown = prompts = unseen = None
        most = config.preview_count or MOST_SHOWN
        if self.codec and config.preview_count is None:
            most = pipeline.affordable(most, _SECONDS_OF_DECODING)
        classes = len(data.space.classes) or model.num_classes
        rows = min(_ROWS if model.condition_width else classes or _COLUMNS, _ROWS, most)
        self._grid = rows, min(most // rows, _COLUMNS)
        if model.condition_width and is_drawn:
            self._shown = read_prompts(data.source, data.conditioner, rows)
            if is_demo:
                prompts, unseen = demo_prompts(data.conditioner, config.eval.num_samples)
            elif config.eval.every:
                prompts = read_prompts(data.source, data.conditioner, config.eval.num_samples)
        self._pairs: dict[str, Tensor] = {}
        if model.picture_embedder and is_drawn:
            batch = validation.some(min(_PAIRS, most))
            real = batch["image" if "image" in batch else "latent"]
            if real.is_floating_point():  # from the cache of an autoencoder
                real = pipeline.decoded(data.space.to_model(real, data.in_channels, draw=False))
            self._pairs = {"condition": batch[PARTNER].cpu(), "real": real.cpu()}
            if config.eval.every:
                batch = validation.some(config.eval.num_samples)
                prompts = Prompts(batch[PARTNER].cpu(), batch["key"])
        evaluator = partial(Evaluator, pipeline, world, prompts=prompts)
        self._oracle = evaluator(None, oracle=True, unseen=unseen) if is_demo else None
        self._distances = evaluator(reference, cache_dir=run.folder / "cache")

    def cost(self) -> tuple[float, float]:
        """Of a preview through an autoencoder: seconds, and sampling's time in training steps."""
        config, size = self._config, self._data.image_size
        if not (self.codec and self.codec.decode_flops and size):
            return 0, 0
        count = len(self._scales) * (_PAIRS if self._pairs else math.prod(self._grid))
        flops = LAPTOP_FLOPS if self._run.world.kind == "cpu" else _ACCELERATOR_FLOPS
        seconds = count * self.codec.decode_flops * math.prod(sides(size)) / flops
        return seconds, count * config.eval.num_steps / config.global_batch_size

    def show(self, ema: EMA[Network], step: int) -> None:
        """For each scale a grid with a class or a prompt in each row, and the demo's score."""
        model, draw = self._pipeline(ema.module()), self._sheet if self._pairs else self._samples
        for scale in self._scales:
            if self._run.world.is_main:
                draw(model, scale, step)
            if self._oracle:
                self._run.log.scores(self._oracle.score(model, scale)[0])
        self._run.world.barrier()  # FSDP's next gather would time out behind a slow grid

    def score(self, ema: EMA[Network], step: int) -> None:
        """For each scale the distances to the real images."""
        model, log = self._pipeline(ema.module()), self._run.log
        for scale in self._scales:
            folder = self._run.folder / "fid" / f"step-{step:08d}-{scale_name(scale)}"
            kept = folder if model.options.save_images else None
            scores, picture = self._distances.score(model, scale, kept)
            log.scores(scores)
            if self._config.sample_every:
                log.picture(step, picture, f"fid-{scale_name(scale)}")

    def _samples(self, model: Pipeline, scale: float, step: int) -> None:
        (rows, columns), log, name = self._grid, self._run.log, scale_name(scale)
        labels, names = (self._shown.vectors, self._shown.captions) if self._shown else (None, [])
        if count := model.num_classes and (len(model.space.classes) or model.num_classes):
            classes = [row * count // rows for row in range(rows)]
            labels, names = torch.tensor(classes), list(map(model.space.class_name, classes))
        labels = None if labels is None else labels.repeat_interleave(columns, dim=0)
        how = model.options.guiding(scale)
        images = model.generate(labels=labels, num=rows * columns, decode=bool(self.codec), **how)
        if not self.codec:
            images = Codec().decode(images[:, torch.arange(3) % images.shape[1]] / 2)
        picture = grid(images, columns=columns, row_labels=names)
        log.picture(step, picture, name, has_data=bool(self._shown))
        if self._shown and self._config.data:  # without the captions, it may be shared
            log.picture(step, grid(images, columns=columns), f"samples-{name}")

    def _sheet(self, model: Pipeline, scale: float, step: int) -> None:
        """It has the user's pictures, so at most the samples alone may be shared."""
        (conditions, real), log, name = self._pairs.values(), self._run.log, scale_name(scale)
        samples = model.generate(labels=conditions, **model.options.guiding(scale))
        channels = max(conditions.shape[1], samples.shape[1])
        rows = torch.cat([with_channels(one, channels) for one in (conditions, samples, real)])
        sheet = grid(rows, columns=len(samples), row_labels=["condition", "sample", "real"])
        log.picture(step, sheet, f"pairs-{name}", has_data=True)
        if (pair := model.condition.pair) and not pair.shows_in_samples:
            log.picture(step, grid(samples, columns=len(samples)), f"samples-{name}")

    def _pipeline(self, network: Network) -> Pipeline:
        data = self._data
        model = Pipeline(network, data.space, data.condition, self._config.eval, self.codec)
        model.world = self._run.world
        return model


def _reference(data: TrainingData, config: Config) -> Source | Path:
    options = data.rendering.applied_to(DataOptions())
    if config.eval.reference is None and data.images == config.data:
        options = replace(config.source, max_samples=None)
    name, size = config.eval.reference or data.images, data.image_size or data.input_size
    flag = "--eval.reference or dataset.ref_path=, or turn it off with --eval.every 0"
    return real_images(name, options, is_demo=config.data is None, size=size, flag=flag)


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
