"""Scores for each guidance scale: distances to real images, and whether the condition shows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gencore import UserError
from gencore.commands import (
    TrainingImages,
    copy_scores,
    gathered,
    opened,
    optional_network,
    record_evaluation,
    recorded_options,
    score_images,
    training_and_held_out,
)
from gencore.console import say, warn
from gencore.data import DataOptions, Source, open_source, scan
from gencore.demo import Scenes, judge, oracle_accuracy
from gencore.evaluation import (
    CopySearch,
    ImageScorer,
    Perceptual,
    open_reference,
    psnr,
    reference_size,
    ssim,
)
from gencore.evaluation import frechet_distance as frechet_distance  # published by this package
from gencore.pictures import grid, save_image, save_picture, with_channels
from gencore.processes import World, on_every_rank
from gencore.settings import Size, sides
from mdt_latent.data.conditions import Conditioner
from mdt_latent.data.infer import label_row
from mdt_latent.data.open import DEMO_SCENES
from mdt_latent.data.pairs import PARTNER
from mdt_latent.data.transforms import LatentTransform
from mdt_latent.flags import Evaluate
from mdt_latent.linear_probe import LinearProbe
from mdt_latent.pipeline import Pipeline, load

_GRID_IMAGES, _MOST_LABELS = 16, 20_000
# These settings of an evaluation make its scores no less comparable.
_INCIDENTAL = ("every", "seeds", "batch_size", "feature_batch_size", "save_images", "subdirs")


class Prompts(NamedTuple):
    vectors: Tensor
    """(N, width), or condition pictures, on the CPU."""
    captions: list[str]
    """A sample's name where it has no caption."""
    targets: Tensor | None = None
    """The real picture of each condition picture."""

    def cycled(self, places: range) -> "Prompts":
        rows = [place % len(self.captions) for place in places]
        targets = None if self.targets is None else self.targets[rows]
        return Prompts(self.vectors[rows], [self.captions[row] for row in rows], targets)


def read_prompts(source: Source, conditioner: Conditioner, limit: int) -> Prompts:
    """Of samples from all over `source`. Every rank gets the same ones."""
    vectors, captions = [], []
    for batch in scan(source, conditioner.condition.row, batch_size=32, limit=limit):
        vectors.append(conditioner(batch).cpu())  # type: ignore[union-attr]
        captions += [text or key for text, key in zip(batch["caption"], batch["key"], strict=True)]
    if not captions:
        raise UserError(f"{source.name} has no usable sample to take conditions from.")
    return Prompts(torch.cat(vectors), captions)


def read_pairs(source: Source, among: np.ndarray | None, model: Pipeline, limit: int) -> Prompts:
    """Likewise for a model of pairs. `among` flags the samples that may be taken."""
    transform = LatentTransform(model.crop(), 0, condition=model.condition)
    batch = next(scan(source, transform, batch_size=limit, limit=limit, among=among), None)
    if batch is None:
        raise UserError(f"{source.name} has no usable pair.")
    return Prompts(batch[PARTNER], batch["key"], batch["image"])


def demo_prompts(conditioner: Conditioner, count: int) -> tuple[Prompts, Prompts]:
    """Of fresh scenes, and of scenes whose captions training never saw."""
    held_out, unseen = Scenes(split="held_out", count=count), Scenes(split="unseen", count=72)
    return read_prompts(held_out, conditioner, count), read_prompts(unseen, conditioner, count)


class Evaluator:
    """Made before training, so that whatever is missing shows at once. All ranks work together.

    Images are scored as they are generated, and never read from a folder. A model whose condition
    has an encoder needs `prompts`; the oracle also judges its pictures for the `unseen` ones.
    """

    def __init__(
        self,
        model: Pipeline,
        world: World,
        reference: Source | Path | None,
        *,
        oracle: bool = False,
        probe: bool = False,
        cache_dir: Path | None = None,
        prompts: Prompts | None = None,
        unseen: Prompts | None = None,
        perceptual: Perceptual | None = None,
    ) -> None:
        self._world, self._oracle, self._unseen, options = world, oracle, unseen, model.options
        self._seeds = options.seed_list()[world.rank :: world.size]
        own = prompts and prompts.cycled(range(world.rank, options.num_samples, world.size))
        self._labels: Tensor | None = own.vectors if own else None
        self._targets, self._perceptual = own.targets if own else None, perceptual
        self._captions = own.captions if own else []
        if options.class_idx is not None:
            label = model.space.label(options.class_idx, model.network.num_classes)
            self._labels = torch.full((len(self._seeds),), label)
        elif isinstance(reference, Source) and (labels := _classes_of(reference, model)):
            self._labels = torch.tensor(labels[world.rank :: world.size])
        self._scorer = self._probe = None
        if reference is None:
            return
        if options.num_samples < 2:
            raise UserError("A distance needs `num_samples` of 2 or more.")
        self._scorer = ImageScorer(
            options.features,
            reference,
            world,
            reference_count=options.reference_count,
            cache_dir=cache_dir,
            feature_size=options.feature_size,
            batch_size=options.feature_batch_size,
            transform=model.crop(),
        )
        self._probe = LinearProbe(reference, model, world) if probe else None

    def score(
        self,
        model: Pipeline,
        scale: float,
        folder: Path | None = None,
        search: CopySearch | None = None,
    ) -> tuple[dict[str, float], Image.Image]:
        """The scores, named by their scale if it guides, and a grid of the first seeds' images."""
        world, shown = self._world, list[Tensor]()
        how = model.options.guiding(scale)

        def judged() -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
            captions = iter(self._captions)
            targets = iter(() if self._targets is None else self._targets)
            for seeds, labels in model.batches(self._seeds, self._labels):
                images, hits = model.generate(seed=seeds, labels=labels, **how), {}
                classes = labels if model.network.num_classes else None
                if self._oracle:
                    asked = list(islice(captions, len(images))) or None
                    hits["oracle"] = judge(images, labels=classes, captions=asked)
                if real := list(islice(targets, len(images))):
                    hits |= self._closeness(images, torch.stack(real))
                if self._probe and classes is not None:
                    hits["probe_accuracy"] = self._probe.classify(images) == classes
                for seed, image in zip(seeds, images, strict=True) if folder else ():
                    thousand = f"{seed - seed % 1000:06d}" if model.options.subdirs else ""
                    save_image(image, Path(str(folder), thousand, f"{seed:06d}.png"))
                shown.extend(images[: _GRID_IMAGES - len(shown), None])
                yield images, hits

        scores = score_images(judged(), world, self._scorer, search)
        oracle, name = scores.pop("oracle", None), scale_name(scale)
        suffix = "" if scale == 1 else f"_{name}"
        named = {k if k.endswith("_count") else k + suffix: v for k, v in scores.items()}
        named |= {"probe_accuracy_real": self._probe.held_out_accuracy} if self._probe else {}
        if oracle is not None:  # the plain name ends up with the last scale's, which sampling uses
            named |= {f"oracle_accuracy_{name}": oracle, "oracle_accuracy": oracle}
        if self._unseen:
            images = model.generate(labels=self._unseen.vectors, **how)
            accuracy = oracle_accuracy(images, captions=self._unseen.captions)
            named["oracle_accuracy_unseen"] = accuracy
        places = world.concatenate(torch.arange(len(shown)) * world.size + world.rank)
        return named, grid(gathered(shown, world)[places.argsort()[:_GRID_IMAGES]])

    def _closeness(self, images: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Of each sample to the real picture of its condition."""
        images, targets = (with_channels(one.cpu(), 3) for one in (images, targets))
        scores = {"psnr": psnr(images, targets), "ssim": ssim(images, targets)}
        if perceptual := self._perceptual:
            scores[perceptual.label] = perceptual(images / 127.5 - 1, targets / 127.5 - 1)
        return scores


def _classes_of(reference: Source, model: Pipeline) -> list[int]:
    """One for each sample, each as often as the real images have it. Empty for random ones."""
    options, count = model.options, model.network.num_classes
    has_labels = count and "label" in reference.fields
    if options.even_classes or isinstance(reference, Scenes) or not has_labels:
        return []
    is_named = model.space.classes and reference.classes
    ours = dict(enumerate(model.space.labels_of(reference.classes) if is_named else range(count)))
    limit = options.reference_count or _MOST_LABELS
    batches = scan(reference, label_row, batch_size=1024, limit=limit)
    found = (ours.get(label) for batch in batches for label in batch["label"].tolist())
    labels = sorted(label for label in found if label is not None)
    places = np.random.RandomState(0).permutation(options.num_samples) + 0.5
    return [labels[int(place * len(labels) / len(places))] for place in places if labels]


def scale_name(scale: float) -> str:
    return "unguided" if scale == 1 else f"cfg{scale:g}"


def real_images(
    reference: str | None, options: DataOptions, *, is_demo: bool, size: Size, flag: str
) -> Source | Path:
    if reference is not None:
        return open_reference(reference, options)
    if is_demo:
        return Scenes(max(sides(size)), split="held_out", count=720)
    raise UserError(
        f"A distance needs real images or their statistics (.npz). Name them with {flag}."
    )


@on_every_rank
def evaluate(args: Evaluate) -> dict[str, Any]:
    """`mdt-latent-eval`: the evaluation of the training loop, on its own."""
    out = Path(args.out).expanduser() if args.out else None
    with opened(args, load) as (model, world):
        world.on_main(lambda: _require_unused(out))
        options = args.options(model.options)
        if args.reference_count is None and options.reference_count is not None:
            least = max(options.reference_count, options.num_samples)
            options = replace(options, reference_count=reference_size(options.features, least))
        model.run_with(options, world, args.precision)
        data = args.data or options.reference or model.saved.description["images"]
        evaluator, scores = _evaluator(args, data, model, world), dict[str, Any]()
        is_guided = model.condition.kind != "none" or args.guidance
        for scale in model.options.scales() if is_guided else [1.0]:
            if args.guidance and args.internal_guidance is None:
                internal = options.internal_scale(scale)
                model.options = replace(model.options, internal_guidance=internal)
            search = CopySearch(world)  # the last scale's counts, which sampling uses
            found, picture = evaluator.score(model, scale, out and out / scale_name(scale), search)
            scores |= found
            if out and world.is_main:
                save_picture(picture, out / f"{scale_name(scale)}.png")
        if args.copies:
            scores |= copy_scores(search, args.model, training_images(model), world)
    how = {k: v for k, v in vars(model.options).items() if k not in _INCIDENTAL}
    how["reference"] = data or "demo"
    return record_evaluation(args.model, model.saved, scores, how, world)


def _evaluator(args: Evaluate, data: str | None, model: Pipeline, world: World) -> Evaluator:
    saved, options, count = model.saved, args.source, model.options.num_samples
    if options == DataOptions() and data is not None and data == saved.config.get("data"):
        options = replace(recorded_options(saved, options), max_samples=None)
    options = model.rendering.applied_to(options)
    if (pair := model.condition.pair) and not (pair.made_by or options.is_paired):
        recorded = {key: saved.config["source"][key] for key in ("pairs", "condition_column")}
        options = replace(options, **recorded)
    is_demo, prompts, unseen = saved.is_demo(), None, None
    real = real_images(data, options, is_demo=is_demo, size=model.crop().size, flag="--data")
    if pair:
        prompts = _unseen_pairs(args.data if isinstance(real, Source) else None, options, model)
        perceptual = optional_network(Perceptual, args.perceptual_net, "vgg", world)
        return Evaluator(model, world, real, prompts=prompts, perceptual=perceptual)
    if model.condition.encoder and is_demo and args.data is None:
        prompts, unseen = demo_prompts(model.conditioner(), count)
    elif model.condition.encoder:  # of the real images' held-out split, or else of the model's data
        own = saved.description["images"] or saved.config.get("data")
        if (name := data if data and isinstance(real, Source) else own) is None:
            raise UserError("This model needs images or captions to draw for. Give --data.")
        held_out = open_source(name, options, need=(), split="held_out")
        prompts = read_prompts(held_out, model.conditioner(), count)
    evaluator = partial(Evaluator, model, world, real, prompts=prompts, unseen=unseen)
    return evaluator(oracle=is_demo and (not prompts or bool(unseen)), probe=args.probe)


def _unseen_pairs(data: str | None, options: DataOptions, model: Pipeline) -> Prompts:
    """Those of `data`, or else those that the run held out."""
    assert model.condition.pair is not None
    if data is None:
        training, held_out = training_and_held_out(training_images(model))
        if held_out is None:
            warn("the run held out no pairs, so it is scored on its own. Give others with --data.")
        source, among = held_out or training
    elif options.is_paired or model.condition.pair.made_by:
        source, among = open_source(data, options, split="held_out", quiet=True), None
    else:
        raise UserError(
            f"Say where the conditions of {data} are, with --condition-data or --pairs."
        )
    prompts = read_pairs(source, among, model, model.options.num_samples)
    say(f"Drawing for {len(prompts.captions):,} conditions of {source.name}.")
    return prompts


def training_images(model: Pipeline) -> TrainingImages:
    def open_images(data: str | None, options: DataOptions, size: Size, split: Any) -> Source:
        if data is None:
            return Scenes(max(sides(size)), count=DEMO_SCENES, split=split)
        return open_source(data, options, split=split)

    saved, images = model.saved, model.saved.description["images"]
    if saved.config and images and "://" not in images:  # the data itself may be their latents
        saved = replace(saved, config=saved.config | {"data": images})
    return TrainingImages(saved, open_images, model.crop())


def _require_unused(out: Path | None) -> None:
    if out and out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"--out {out} is in use. Give a new folder, so that no old image is in it.")
