"""Scoring reconstructions, in `-eval` and in training."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gencore.commands import (
    check_held_out,
    opened,
    optional_network,
    record_evaluation,
    score_images,
)
from gencore.console import say
from gencore.data import scan, to_device
from gencore.demo import judge
from gencore.evaluation import ImageScorer, Perceptual, psnr, ssim
from gencore.pictures import with_channels
from gencore.processes import World, on_every_rank
from gencore.runs import Run
from gencore.training import EMA
from vqvae_hpu.config import Config
from vqvae_hpu.data.open import Dataset, open_data, steps_per_epoch
from vqvae_hpu.data.transforms import images_and_masks, to_signed
from vqvae_hpu.flags import Evaluate
from vqvae_hpu.method.code_revival import quantizers
from vqvae_hpu.method.vqvae import VQVAE
from vqvae_hpu.pipeline import Pipeline, load
from vqvae_hpu.reconstruct import dataset_for, picture, stages
from vqvae_hpu.vqgan import VQGAN

_ROWS = 8


@on_every_rank
def evaluate(args: Evaluate) -> dict[str, Any]:
    with opened(args, load) as (model, world):
        dataset, size = dataset_for(model, args, held_out=True), model.network.image_size
        source, layout = dataset.source, dataset.transform.layout

        def make_scorer(features: str) -> ImageScorer:
            options = args.given("feature_size", "batch_size", reference_count="num")
            options["transform"] = replace(dataset.transform, masks=False)
            return ImageScorer(features, source, world, **options)

        net, features = ("none", "demo") if layout == "demo" else ("vgg", "inception")
        perceptual = optional_network(Perceptual, args.perceptual_net, net, world)
        scorer = optional_network(make_scorer, args.features, features, world)
        reading = args.given("batch_size", "workers", limit="num")
        batches = scan(source, dataset.transform, world, **reading)
        scores = score(model, batches, world, perceptual, scorer, is_demo=layout == "demo")
    held_out = check_held_out(model.saved, source.name, source, every_split=layout == "imagenetS")
    how = {"data": source.name, "held_out": held_out, "image_size": size}
    how |= {key: getattr(args, key) for key in ("features", "feature_size", "perceptual_net")}
    return record_evaluation(args.model, model.saved, scores, how, world)


@torch.no_grad()
def score(
    model: Pipeline,
    batches: Iterable[dict[str, Any]],
    world: World,
    perceptual: Perceptual | None,
    scorer: ImageScorer | None = None,
    *,
    is_demo: bool,
) -> dict[str, Any]:
    """How well this rank's `batches` and the others' are reconstructed, and which codes serve."""
    usage = {
        prefix: torch.zeros(len(model.network.v_patch_nums), quantizer.vocab_size).double()
        for prefix, quantizer in quantizers(model.network).items()
    }

    def judged() -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        for batch in batches:
            images, masks = images_and_masks(batch)
            with world.autocast():
                tokens = model.network.encode(images, masks)
                decoded = with_channels(model.generate(tokens), 3)
            each = {"psnr": psnr(decoded, batch["image"]), "ssim": ssim(decoded, batch["image"])}
            if perceptual:
                each[perceptual.label] = perceptual(images, to_signed(decoded))
            if is_demo:
                captions = [one for (one,) in batch["captions"]]
                each["oracle_accuracy"] = judge(decoded.cpu(), captions=captions)
            for counts, maps in zip(usage.values(), tokens, strict=False):
                for row, codes in zip(counts, maps or (), strict=True):
                    row += codes.cpu().flatten().bincount(minlength=len(row))
            yield decoded, each

    scores = score_images(judged(), world, scorer)
    for prefix, counts in ((prefix, world.sum(own)) for prefix, own in usage.items()):
        entropy = torch.special.entr(counts.sum(0) / counts.sum()).sum()
        scores[f"{prefix}codebook_usage"] = float(counts.any(0).double().mean())
        scores[f"{prefix}codebook_perplexity"] = float(entropy.exp())
        scores[f"{prefix}codebook_usage_by_scale"] = (counts > 0).double().mean(1).tolist()
    return {**scores, "images": scores["sample_count"]}


class Monitor:
    """Holds this rank's share of a fixed set of images."""

    def __init__(self, gan: VQGAN, training: Dataset, run: Run[Config]) -> None:
        self._perceptual, self._run, config, world = gan.perceptual, run, run.config, run.world
        self.every = 0
        """Steps between scores, beside those that come with each picture."""
        if config.val_interval:
            self.every = max(1, round(config.val_interval * steps_per_epoch(training, config)))
        if not (self.every or config.sample_every):
            return
        dataset = open_data(config, config.val_data or config.data, held_out=True)
        self._is_demo = dataset.transform.layout == "demo"
        splits = (training.source.split or "").split("+")
        if not config.val_data and (dataset.source.split or "") in splits:
            say("Validating on training images. Give others with --val-data.")
        size = config.device_batch_size or max(1, config.global_batch_size // world.size)
        on_host, limit = World(world.rank, world.size), config.val_samples
        batches = scan(dataset.source, dataset.transform, on_host, batch_size=size, limit=limit)
        self._batches = list(batches)

    def score(self, ema: EMA[VQVAE], step: int) -> None:
        """Unless `show` does at this step. Call on every rank."""
        config = self._run.config
        if not self._run.is_due(step, config.sample_every, config.first_sample):
            self._score(Pipeline(ema.module()))

    def show(self, ema: EMA[VQVAE], step: int) -> None:
        """The scores, and a picture of the first images after each scale. Call on every rank."""
        self._score(model := Pipeline(ema.module()))
        if self._run.world.is_main and self._batches:
            batch = self._batches[0]
            given = [batch[name][:_ROWS] for name in ("image", "mask") if name in batch]
            with self._run.world.autocast():
                self._run.log.picture(step, picture(stages(model, *given)), "scales", has_data=True)

    def _score(self, model: Pipeline) -> None:
        world, log = self._run.world, self._run.log
        batches = (to_device(batch, world.device) for batch in self._batches)
        scores = score(model, batches, world, self._perceptual, is_demo=self._is_demo)
        log.scores({name: value for name, value in scores.items() if isinstance(value, float)})
