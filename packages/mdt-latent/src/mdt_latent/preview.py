"""Pictures and scores during training."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gencore import UserError
from gencore.console import warn
from gencore.data import DataOptions
from gencore.pictures import grid, with_channels
from gencore.processes import World
from gencore.runs import Log, Validation
from gencore.settings import sides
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
        self,
        model: Network,
        data: TrainingData,
        config: Config,
        world: World,
        folder: Path,
        validation: Validation,
    ) -> None:
        self._config, self._data, self._world, self._folder = config, data, world, folder
        is_guided = data.conditioner.condition.can_guide(model.num_classes)
        self._scales = config.eval.scales() if is_guided else [1.0]
        is_demo, reference = config.data is None, None
        if config.eval.every:
            own = config.eval.reference is None and data.images == config.data
            reference = real_images(
                config.eval.reference or data.images,
                replace(config.source, max_samples=None)
                if own
                else data.rendering.applied_to(DataOptions()),
                is_demo=is_demo,
                size=data.image_size or data.input_size,
                flag="--eval.reference or dataset.ref_path=, or turn it off with --eval.every 0",
            )
        is_drawn = config.sample_every or config.eval.every
        self.codec = _codec(data, config, world) if is_drawn else None
        self._shown = prompts = unseen = None
        most = config.preview_count or MOST_SHOWN
        if self.codec and config.preview_count is None:
            most = self._pipeline(model).affordable(most, _SECONDS_OF_DECODING)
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
            batch, pipeline = validation.some(min(_PAIRS, most)), self._pipeline(model)
            real = batch["image" if "image" in batch else "latent"]
            if real.is_floating_point():  # from the cache of an autoencoder
                real = pipeline.decoded(data.space.to_model(real, data.in_channels, draw=False))
            self._pairs = {"condition": batch[PARTNER].cpu(), "real": real.cpu()}
            if config.eval.every:
                batch = validation.some(config.eval.num_samples)
                prompts = Prompts(batch[PARTNER].cpu(), batch["key"])
        evaluator = partial(Evaluator, self._pipeline(model), world, prompts=prompts)
        self._oracle = evaluator(None, oracle=True, unseen=unseen) if is_demo else None
        self._distances = evaluator(reference, cache_dir=folder / "cache")

    def cost(self) -> tuple[float, float]:
        """Of a preview through an autoencoder: seconds, and sampling's time in training steps."""
        config, size = self._config, self._data.image_size
        if not (self.codec and self.codec.decode_flops and size):
            return 0, 0
        count = len(self._scales) * (_PAIRS if self._pairs else math.prod(self._grid))
        flops = LAPTOP_FLOPS if self._world.kind == "cpu" else _ACCELERATOR_FLOPS
        seconds = count * self.codec.decode_flops * math.prod(sides(size)) / flops
        return seconds, count * config.eval.num_steps / config.global_batch_size

    def show(self, network: Network, step: int, log: Log) -> None:
        """For each scale a grid with a class or a prompt in each row, and the demo's score."""
        model, (labels, names) = self._pipeline(network), self._rows(network)
        how: dict[str, Any] = {"num": math.prod(self._grid), "decode": bool(self.codec)}
        how["internal_guidance"] = model.options.internal_guidance
        for scale in self._scales:
            if self._world.is_main and self._pairs:
                self._show_pairs(model, scale, step, log)
            elif self._world.is_main:
                images = model.generate(labels=labels, guidance=scale, **how)
                if not self.codec:
                    images = Codec().decode(images[:, torch.arange(3) % images.shape[1]] / 2)
                picture = grid(images, columns=self._grid[1], row_labels=names)
                log.picture(step, picture, scale_name(scale), has_data=bool(self._shown))
                if self._shown and self._config.data:  # without the captions, it may be shared
                    log.picture(
                        step, grid(images, columns=self._grid[1]), f"samples-{scale_name(scale)}"
                    )
            if self._oracle:
                log.scores(self._oracle.score(model, scale)[0])
        self._world.barrier()  # FSDP's next gather would time out behind a slow grid

    def _show_pairs(self, model: Pipeline, scale: float, step: int, log: Log) -> None:
        """The sheet has the user's pictures, so only the samples alone may be shared."""
        conditions, real = self._pairs.values()
        internal, name = model.options.internal_guidance, scale_name(scale)
        samples = model.generate(labels=conditions, guidance=scale, internal_guidance=internal)
        channels = max(conditions.shape[1], samples.shape[1])
        rows = torch.cat([with_channels(one, channels) for one in (conditions, samples, real)])
        sheet = grid(rows, columns=len(samples), row_labels=["condition", "sample", "real"])
        log.picture(step, sheet, f"pairs-{name}", has_data=True)
        log.picture(step, grid(samples, columns=len(samples)), f"samples-{name}")

    def score(self, network: Network, step: int, log: Log) -> None:
        """For each scale the distances to the real images."""
        for scale in self._scales:
            name = scale_name(scale)
            folder = self._folder / "fid" / f"step-{step:08d}-{name}"
            kept = folder if self._config.eval.save_images else None
            scores, picture = self._distances.score(self._pipeline(network), scale, kept)
            log.scores(scores)
            if self._config.sample_every:
                log.picture(step, picture, f"fid-{name}")

    def _pipeline(self, network: Network) -> Pipeline:
        space, condition = self._data.space, self._data.conditioner.condition
        model = Pipeline(network, space, condition, self._config.eval, self.codec)
        model.world = self._world
        return model

    def _rows(self, network: Network) -> tuple[Tensor | None, list[str]]:
        """The labels of all pictures in a grid, and the names of its rows."""
        rows, columns = self._grid
        if self._shown:
            return self._shown.vectors.repeat_interleave(columns, dim=0), self._shown.captions
        if not network.num_classes:
            return None, []
        count = len(self._data.space.classes) or network.num_classes
        classes = [row * count // rows for row in range(rows)]
        names = list(map(self._data.space.class_name, classes))
        return torch.tensor(classes).repeat_interleave(columns), names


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
