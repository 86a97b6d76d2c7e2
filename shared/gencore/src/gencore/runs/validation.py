"""`val_loss`: the loss of the EMA weights on held-out samples, always with the same noise."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gencore.console import muted, say, warn
from gencore.data import DataOptions, Filter, IndexedSource, Source, StreamSource, Transform, scan
from gencore.data.held_out import (
    FOR_A_VERDICT,
    USUAL_SHARE,
    Share,
    choose_share,
    flags,
    seen_in_training,
)
from gencore.data.loader.collate import Batch, to_device
from gencore.data.order import ShareFilter
from gencore.errors import UserError
from gencore.evaluation import Means
from gencore.runs.job import Job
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
    """Measures `val_loss`, and the same on as many training samples.

    `open_held_out(data, options)` opens the held-out split of `data`, where None is the demo.
    `loss(model, batch)` draws its noise from torch's own generator, and returns the batch's mean.
    """

    def __init__(
        self,
        run: Run[Any],
        training: ValidationData,
        open_held_out: Callable[[str | None, DataOptions], ValidationData],
        loss: Callable[[Any, Batch], Tensor],
    ) -> None:
        self._run, self._world, self._loss, self._training = run, run.world, loss, training
        self._held_out = held_out_examples(run.config, training.source, open_held_out)
        self._flags: np.ndarray | None = None
        self.share: np.ndarray | ShareFilter | None = None
        """The share of the training source that `run.batches` must leave out."""
        if self._held_out and run.config.data and run.config.eval_every != 0:
            self._pass_over_copies(self._held_out)
        if self._held_out is None and run.config.val_share != 0:
            self._divide(training, run.config)
        if self._held_out is None and run.config.eval_every:
            warn("there is no held-out data for --eval-every. Give --val-data or --val-share.")
        if held_out := self._held_out:
            count = held_out.source.sample_count() if self._flags is None else self._flags.sum()
            self._count = int(min(count or math.inf, run.config.val_samples))
            run.held_out = f"{held_out.source.first_digest or held_out.source.fingerprint}"
            run.held_out += f"/{self._count}"

    def job(self, ema: EMA[Any]) -> Job:
        def measure(step: int) -> None:
            config, since = self._run.config, self._run.best.since
            scores = self._measure(ema.module()) | ({"val_since": since} if since else {})
            # On a small set a plan validates every few seconds. One result per log step is shown.
            is_repeat = step % config.log_every >= (config.eval_every or math.inf)
            self._run.log.scores(scores, quietly=is_repeat and not config.is_typed("eval_every"))

        if self._held_out is None:
            return Job(0, measure)
        config = self._run.config
        # Two sets take a forward pass each, and a step costs three for each of its samples.
        cost = 2 * self._count / (3 * config.global_batch_size)
        every = self._interval(cost)
        if every and config.time_budget and not config.dry_run:
            _ = self._sets  # read now, since that is paid once and not at every interval
        return Job(every, measure, steps=cost, setting="eval_every")

    def some(self, count: int) -> Batch:
        """For previews: held-out samples as their transform gives them, or else training ones."""
        data = self._held_out or self._training
        options: dict[str, Any] = {"keep": data.keep, "limit": count, "among": self._flags}
        alone = self._world.alone()
        return next(scan(data.source, data.transform, alone, batch_size=count, **options))

    def _pass_over_copies(self, held_out: ValidationData) -> None:
        own, config = held_out.source, self._run.config
        training = self._run.source or self._training.source
        if config.source.plain_images or not (
            isinstance(own, IndexedSource) and isinstance(training, IndexedSource)
        ):
            return
        find = partial(seen_in_training, own, training, held_out.transform, config.val_samples)
        looked_at, seen = self._run.remembered(f"seen/{own.fingerprint}/{config.val_samples}", find)
        if seen:
            warn(
                f"{len(seen):,} of {len(looked_at):,} held-out samples are copies of training "
                f"pictures, such as {seen[0]}, so val_loss leaves them out."
            )
            self._flags = flags(own, {*looked_at} - {*seen})
            if not self._flags.any():
                self._held_out = self._flags = None

    def _divide(self, training: ValidationData, config: RunConfig) -> None:
        if isinstance(source := training.source, StreamSource):
            share = config.val_share or self._run.remembered("share", partial(_of_stream, source))
            others = ShareFilter(share, False, training.keep, not config.source.plain_images)
            try:
                self._held_out = _probed(replace(training, keep=replace(others, held_out=True)))
                self._training, self.share = replace(training, keep=others), others
                say(f"Holding out {share:.1%} of the stream's samples, for val_loss.")
            except UserError as error:
                say(f"The held-out share gives no val_loss: {error}")
            return
        assert isinstance(source, IndexedSource)
        measured, left_out = held_out_share(self._run, source, training.transform)
        extra = len(left_out) - len(measured)
        more = f", and {extra:,} more, such as their copies" if extra else ""
        count = (self._run.source or source).unit_count()
        say(f"Holding out {len(measured):,} of {count:,} samples for val_loss{more}.")
        self.share = flags(source, left_out)
        if (is_measured := flags(source, measured)).any():
            self._held_out, self._flags = training, is_measured

    def _interval(self, cost: float) -> int:
        config = self._run.config
        if config.eval_every is not None:
            return config.eval_every
        every = math.ceil(cost / _SHARE_OF_TIME)
        if config.data is None and every > config.first_length():
            return 0
        # A line is logged anyway at such steps.
        return config.log_every * math.ceil(every / config.log_every)

    @cached_property
    def _sets(self) -> dict[str, list[Batch]]:
        """Every rank reads all batches, so that they are the same for any number of ranks."""
        assert self._held_out is not None
        held_out = list(self._read(self._held_out, self._flags, self._run.config.val_samples))
        count = sum(len(batch["key"]) for batch in held_out)
        others = ~self.share if isinstance(self.share, np.ndarray) else None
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


def held_out_share(run: Run[Any], source: IndexedSource, transform: Transform) -> Share:
    """What `--val-share` takes of the run's data, which `source` is or caches. Collective."""
    whole, config = run.source if isinstance(run.source, IndexedSource) else source, run.config
    sizes, by_name = (config.val_share, config.val_samples), config.source.plain_images
    find = partial(choose_share, whole, transform, *sizes, by_name=by_name)
    return Share(*run.remembered("share", find))


def _of_stream(source: StreamSource) -> float:
    """Chance decides how many a share of a stream holds, so it aims above what a verdict needs."""
    wanted = 1.5 * FOR_A_VERDICT
    return min(max(wanted / source.rough_count(wanted / USUAL_SHARE), USUAL_SHARE), 0.15)


def held_out_examples(
    config: RunConfig,
    training: Source,
    open_held_out: Callable[[str | None, DataOptions], ValidationData],
) -> ValidationData | None:
    """`--val-data`, or the data's own held-out split. Training samples never stand in."""
    options = replace(config.source, split=None, max_samples=None)
    if config.val_data is not None:
        found = open_held_out(config.val_data, options.for_val_data())
        # Two commands with shards of the same names differ only in their first sample.
        identities = {(one.fingerprint, one.first_digest) for one in (found.source, training)}
        if len(identities) > 1 and config.val_data != config.data:
            return _probed(found)
    elif training.split is None or (config.eval_every == 0 and config.val_share == 0):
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
