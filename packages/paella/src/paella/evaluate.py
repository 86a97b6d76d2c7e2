"""`paella-eval`: the loss on held-out examples, and scores of pictures drawn for their captions."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from gencore import UserError
from gencore.commands import (
    TrainingImages,
    check_held_out,
    copy_scores,
    evaluation_data,
    opened,
    record_evaluation,
    score_images,
)
from gencore.data import Cache, DataOptions, Source, scan
from gencore.demo import judge
from gencore.encoders import load_encoder_pair, share_space
from gencore.evaluation import CopySearch, ImageScorer, reference_size
from gencore.processes import World, on_every_rank
from paella.data.examples import Batch, open_captioned, pixels
from paella.flags import Evaluate
from paella.method.objective import denoising_loss
from paella.pipeline import Pipeline, load, seeded
from paella.preview import demo_accuracy


@on_every_rank
def evaluate(args: Evaluate) -> dict[str, Any]:
    with opened(args, load) as (paella, world):
        paella.sampling = replace(paella.sampling, **args.sampling())
        saved, side, (data, source) = paella.saved, paella.side(), _held_out(args, paella)
        how = {"data": source.name, "held_out": check_held_out(saved, data, source)}
        scorer, search = _scorer(args, paella, source, world, data is None), CopySearch(world)
        reading = args.given("batch_size", "workers", limit="num")
        batches = scan(source, pixels(side), world, **reading)
        judged = _judged(batches, paella, world, args.seed, is_demo=data is None)
        scores = score_images(judged, world, scorer, search)
        scores["perplexity"] = math.exp(min(scores["loss"], 700))
        scores["examples"] = scores["sample_count"]
        if args.copies:
            scores |= copy_scores(search, args.model, training_images(paella), world)
        if data is None:
            drawing = {"seed": args.seed, "batch_size": (count := min(72, args.num))}
            scores["oracle_accuracy_unseen"] = demo_accuracy(paella, "unseen", count, **drawing)
    how |= {key: getattr(args, key) for key in ("features", "feature_size", "reference")}
    how["sampling"] = asdict(paella.sampling)
    return record_evaluation(args.model, saved, scores, how, world)


def training_images(paella: Pipeline) -> TrainingImages:
    def open_images(data: str | None, options: DataOptions, held_out: bool) -> Source:
        return open_captioned(data, options, paella.side(), "held_out" if held_out else "train")

    return TrainingImages(paella.saved, open_images, pixels(paella.side()))


def _held_out(args: Evaluate, paella: Pipeline) -> tuple[str | None, Source]:
    """The data to score on, by its name and opened. A cache stands for its images."""
    data, options = evaluation_data(paella.saved, args.data, args.source)
    if data is None:
        options = replace(options, max_samples=args.num)  # the first scenes cover every caption
    blank = paella.is_unconditional or paella.saved.config.get("text_dropout") == 1
    source = open_captioned(data, options, paella.side(), "held_out", blank_captions=blank)
    if not isinstance(source, Cache):
        return data, source
    if not os.path.exists(origin := source.origin):
        raise UserError(f"{data} holds tokens, not images. Give images with --data.")
    return origin, open_captioned(origin, options, paella.side(), "held_out", blank_captions=blank)


def _scorer(
    args: Evaluate, paella: Pipeline, source: Source, world: World, is_demo: bool
) -> ImageScorer | None:
    usual = "demo" if is_demo else paella.saved.config.get("eval_features", "inception")
    if (features := args.features or usual) == "none":
        return None
    side, sizes = paella.side(), args.given("feature_size")
    sizes["reference_count"] = reference_size(features, args.num)
    reference = args.reference or source
    return ImageScorer(features, reference, world, image_size=side, transform=pixels(side), **sizes)


def _judged(
    batches: Iterable[Batch], paella: Pipeline, world: World, seed: int, *, is_demo: bool
) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """A picture for each caption, with the loss, CLIP's cosine and the demo's oracle."""
    names = () if paella.is_unconditional else paella.text_recipe.text_encoders
    name = next((name for name in names if share_space(name, name)), None)
    clip = None if name is None else load_encoder_pair(name, name, world.device)
    unet, smoothing = paella.network, paella.saved.config.get("label_smoothing", 0.1)
    world.seed(seed, world.rank)
    generator = seeded(seed + world.rank, world.device)
    for batch in batches:
        with world.autocast():
            captions, tokens = batch["caption"], paella.tokenizer().encode(batch["image"])
            captions = [""] * len(captions) if paella.is_unconditional else captions
            r = torch.rand(len(tokens), device=tokens.device)
            uniform, text = torch.rand_like(tokens.float()), paella.conditions(captions)
            noise = torch.randint_like(tokens, unet.num_labels)
            loss = denoising_loss(unet, tokens, *text, r, uniform, noise, None, smoothing)
            images = paella.generate(captions, seed=generator, batch_size=len(r), floats=True)
        scores = loss._asdict()
        if clip is not None:
            features = clip[0].pooled(captions), clip[1](images.to(world.device))
            scores["clip_score"] = 100 * torch.cosine_similarity(*features).clamp(min=0)
        if is_demo:
            scores["oracle_accuracy"] = judge(images, captions=captions)
        yield images, scores
