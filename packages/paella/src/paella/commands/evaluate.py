"""`paella-eval`: the loss on held-out examples, and scores of pictures drawn for their captions."""

import math
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from gencore import UserError
from gencore.data import Cache, Source, scan
from gencore.demo import judge, oracle_accuracy
from gencore.encoders import load_encoder_pair, share_space
from gencore.evaluation import ImageScorer
from gencore.processes import World, on_every_rank, open_world
from gencore.runs import SavedModel, check_held_out, evaluation_data
from paella.commands.arguments import Evaluate
from paella.data.examples import Batch, open_captioned, pixels
from paella.method.objective import denoising_loss
from paella.pipeline import TrainedPaella, build, read_paella, seeded
from paella.scores.preview import demo_captions


@on_every_rank
def evaluate(args: Evaluate) -> dict[str, Any]:
    saved = read_paella(args.model, args.tokenizer, args.text_encoders, args.ema_width)
    data, options = evaluation_data(saved, args.data, args.source)
    with open_world(args) as world:
        paella = build(saved, args.model, world.device)
        paella.sampling = replace(paella.sampling, **args.sampling())
        if data is None:
            options = replace(options, max_samples=args.num)  # the first scenes cover every caption
        source = open_captioned(data, options, paella.side(), "held_out")
        if isinstance(source, Cache):
            if not os.path.exists(source.origin):
                raise UserError(f"{data} holds tokens, not images. Give images with --data.")
            data = source.origin
            source = open_captioned(data, options, paella.side(), "held_out")
        held_out = check_held_out(saved, data, source)

        scorer = _scorer(args, saved, source, paella.side(), world, is_demo=data is None)
        examples = _Examples(paella, saved, world, is_demo=data is None)
        batches = scan(
            source,
            pixels(paella.side()),
            world,
            batch_size=args.batch_size,
            workers=args.workers,
            limit=args.num,
        )
        world.seed(args.seed, world.rank)
        pictures = examples.pictures(batches, seeded(args.seed + world.rank, world.device))
        if scorer is None:
            for _ in pictures:
                pass
        distances = {} if scorer is None else scorer.score(pictures)
        scores = examples.means()
        if data is None:
            unseen = demo_captions("unseen", min(72, args.num))
            drawn = paella.sample(unseen, seed=args.seed)
            scores["oracle_accuracy_unseen"] = oracle_accuracy(drawn, captions=unseen)
    about = {
        "sample_count": scores["examples"],
        "data": source.name,
        "held_out": held_out,
        **saved.about(),
    }
    return {**scores, **distances, **about, "sampling": asdict(paella.sampling)}


class _Examples:
    """Sums the scores that belong to single examples, while their pictures stream past."""

    def __init__(self, paella: TrainedPaella, saved: SavedModel, world: World, is_demo: bool):
        self._paella, self._world, self._is_demo = paella, world, is_demo
        self._smoothing = saved.config.get("label_smoothing", 0.1)
        names = paella.text_recipe.text_encoders
        clip = next((name for name in names if share_space(name, name)), None)
        self._clip = None if clip is None else load_encoder_pair(clip, clip, world.device)
        self._sums: dict[str, float] = {}

    def pictures(self, batches: Iterator[Batch], generator: torch.Generator) -> Iterator[Tensor]:
        paella = self._paella
        for batch in batches:
            captions, tokens = batch["caption"], paella.tokenizer().encode(batch["image"])
            r, uniform = torch.rand_like(tokens[:, 0, 0].float()), torch.rand_like(tokens.float())
            noise, text = torch.randint_like(tokens, paella.num_labels), paella.conditions(captions)
            with self._world.autocast():
                loss = denoising_loss(
                    paella, tokens, *text, r, uniform, noise, None, self._smoothing
                )
            images = paella.sample(captions, generator=generator)
            means = loss._asdict()
            if self._clip is not None:
                cosines = torch.cosine_similarity(
                    self._clip[0].pooled(captions), self._clip[1](images)
                )
                means["clip_score"] = 100 * cosines.clamp(min=0).mean()
            if self._is_demo:
                means["oracle_accuracy"] = judge(images, captions=captions).double().mean()
            for name, mean in {"examples": 1, **means}.items():
                self._sums[name] = self._sums.get(name, 0) + float(mean) * len(tokens)
            yield images

    def means(self) -> dict[str, float]:
        """Over all ranks, some of which may have had no example."""
        parts = [sums for sums in self._world.gather(self._sums) if sums]
        totals = {name: sum(sums[name] for sums in parts) for name in parts[0]}
        count = round(totals.pop("examples"))
        means = {name: total / count for name, total in totals.items()}
        return {**means, "perplexity": math.exp(min(means["loss"], 700)), "examples": count}


def _scorer(
    args: Evaluate, saved: SavedModel, source: Source, side: int, world: World, is_demo: bool
) -> ImageScorer | None:
    is_original = saved.config.get("preset", "original") == "original"
    features = args.features or ("demo" if is_demo else "inception" if is_original else "dinov2")
    if features == "none":
        return None
    return ImageScorer(
        features,
        args.reference or source,
        world,
        image_size=side,
        reference_count=args.num,
        feature_size=args.feature_size,
        transform=pixels(side),
    )
