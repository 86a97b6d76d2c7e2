"""`val_loss`: the loss of the EMA weights on held-out samples, always with the same noise."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gencore.console import muted, say, warn
from gencore.data import DataOptions, Filter, IndexedSource, Source, Transform, is_held_out, scan
from gencore.data.loader.collate import Batch, to_device
from gencore.errors import UserError
from gencore.evaluation import Means
from gencore.processes import World
from gencore.runs.models.best import Best
from gencore.runs.run import Run
from gencore.settings import RunConfig
from gencore.training import EMA

_BATCH_SIZE = 32
_SHARE_OF_TIME = 0.03


@dataclass(frozen=True)
class ValidationData:
    """A source, and how its samples become the batches that a loss takes."""

    source: Source
    transform: Transform
    """Without augmentation."""
    keep: Filter | None = None
    encode: Callable[[Batch], Batch] = dict
    """Runs the frozen encoders, once."""


class Validation:
    """Measures `val_loss`, and the same on as many training samples, and keeps the best model.

    `open_held_out(data, options)` opens the held-out split of `data`, where None is the demo.
    `loss(model, batch)` draws its noise from torch's own generator, and returns the batch's mean.
    """

    def __init__(
        self,
        run: Run[Any],
        world: World,
        training: ValidationData,
        open_held_out: Callable[[str | None, DataOptions], ValidationData],
        loss: Callable[[Any, Batch], Tensor],
    ) -> None:
        self._run, self._world, self._loss, self._training = run, world, loss, training
        self._held_out = held_out_examples(run.config, training.source, open_held_out)
        self._flags: np.ndarray | None = None
        self.share = 0.0
        """The share of the training source that `run.batches` must leave out."""
        if self._held_out is None and run.config.val_share:
            self._divide(training, run.config)
        if self._held_out is None and run.config.eval_every:
            warn("there is no held-out data for --eval-every. Give --val-data or --val-share.")
        self._best = Best(run.folder, run.config.best_by)
        self._has_begun = self._has_score = False

    def update(self, step: int, ema: EMA[Any]) -> None:
        """Call on every rank after each step's other scores, and before `run.end_step`."""
        run, world, config = self._run, self._world, self._run.config
        if not self._has_begun:
            self._has_begun = True
            world.on_main(lambda: self._best.go_back_to(step - 1))
        if run.is_due(step, self._every):
            with run.stop.cutting_short():
                run.log.scores(self._measure(ema.module()))
        value = run.log.score_of_this_step(config.best_by)
        if config.best_by != "val_loss":  # some scores are known to the main rank alone
            value = world.gather(value)[0]
            self._has_score |= value is not None
            if step == config.max_steps and not self._has_score:
                warn(f"no score called {config.best_by} was logged, so --best-by kept no model.")
        if value is not None and world.on_main(lambda: self._best.is_beaten_by(value)):
            model, last_save = run.model_at(step), step - step % config.save_every
            world.on_main(lambda: self._best.replace(model, value, last_save))

    def _divide(self, training: ValidationData, config: RunConfig) -> None:
        if not isinstance(training.source, IndexedSource):
            if config.is_typed("val_share") and self._run.is_new:
                raise UserError("--val-share cannot divide a stream. Give --val-data instead.")
            return
        flags = is_held_out(training.source, config.val_share)
        say(f"Holding out {flags.sum():,} of {len(flags):,} samples, for val_loss.")
        if flags.any():
            self._held_out, self._flags, self.share = training, flags, config.val_share

    @cached_property
    def _every(self) -> int:
        config = self._run.config
        if self._held_out is None:
            return 0
        if config.eval_every is not None:
            return config.eval_every
        count = self._held_out.source.sample_count() if self._flags is None else self._flags.sum()
        # Two sets take a forward pass each, and a step costs three for each of its samples.
        cost = 2 * min(count or math.inf, config.val_samples) / (3 * config.global_batch_size)
        every = math.ceil(cost / _SHARE_OF_TIME)
        if config.data is None and every > config.max_steps:
            return 0
        # A line is logged anyway at such steps.
        return config.log_every * math.ceil(every / config.log_every)

    @cached_property
    def _sets(self) -> dict[str, list[Batch]]:
        """Every rank reads all batches, so that they are the same for any number of ranks."""
        assert self._held_out is not None
        held_out = list(self._read(self._held_out, self._flags, self._run.config.val_samples))
        count = sum(len(batch["key"]) for batch in held_out)
        others = None if self._flags is None else ~self._flags
        return {
            "val_loss": held_out,
            "train_loss": list(self._read(self._training, others, count or 1)),
        }

    def _read(
        self, examples: ValidationData, among: np.ndarray | None, limit: int
    ) -> Iterator[Batch]:
        config, world = self._run.config, self._world.alone()
        size = min(_BATCH_SIZE, config.device_batch_size or _BATCH_SIZE)
        options: dict[str, Any] = {"keep": examples.keep, "limit": limit, "among": among}
        for batch in scan(examples.source, examples.transform, world, batch_size=size, **options):
            world.seed(0)
            encoded = examples.encode(batch) | {"key": batch["key"]}
            yield {k: v.cpu() if isinstance(v, Tensor) else v for k, v in encoded.items()}

    @torch.no_grad()
    def _measure(self, model: Any) -> dict[str, float]:
        world, scores = self._world, {}
        with torch.random.fork_rng(devices=[]):  # on a device, the next step seeds anew
            for name, batches in self._sets.items():
                means = Means()
                for number in range(world.rank, len(batches), world.size):
                    world.seed(0, number)
                    batch = to_device(batches[number], world.device)
                    with world.autocast():
                        means.add(len(batch["key"]), loss=self._loss(model, batch))
                total = means.total(world)
                scores[name] = total["loss"]
                scores.setdefault("val_count", total["sample_count"])
        return scores


def held_out_examples(
    config: RunConfig,
    training: Source,
    open_held_out: Callable[[str | None, DataOptions], ValidationData],
) -> ValidationData | None:
    """`--val-data`, or the data's own held-out split. Training samples never stand in."""
    options = replace(config.source, split=None, max_samples=None)
    if config.val_data is not None:
        found = open_held_out(config.val_data, replace(options, table=None))
        # Two commands with shards of the same names differ only in their first sample.
        identities = {(one.fingerprint, one.first_digest) for one in (found.source, training)}
        if len(identities) > 1 and config.val_data != config.data:
            return _probed(found)
    elif training.split is None or (config.eval_every == 0 and not config.val_share):
        return None
    try:
        with muted():
            found = open_held_out(config.data, options)
            if found.source.split not in (None, *(training.split or "").split("+")):
                return _probed(found)
    except UserError as error:
        say(f"The held-out split gives no val_loss: {error}")
    if config.val_data:
        warn("--val-data is the training data, so it gives no val_loss.")
    return None


def _probed(data: ValidationData) -> ValidationData:
    """Starting a scan tries some samples, so that unusable data shows before step 1."""
    scan(data.source, data.transform, batch_size=1, keep=data.keep, limit=1)
    return data
