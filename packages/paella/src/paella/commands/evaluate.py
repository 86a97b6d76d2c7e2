"""`paella-eval`: the loss on held-out examples, and scores of pictures drawn for their captions."""

import os
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from gencore import UserError
from gencore.data import Cache, DataOptions, Source, scan
from gencore.demo import oracle_accuracy
from gencore.evaluation import CopySearch, ImageScorer
from gencore.processes import World, on_every_rank, open_world
from gencore.runs import SavedModel, check_held_out, copy_scores, evaluation_data, record_evaluation
from paella.commands.arguments import Evaluate
from paella.data.examples import open_captioned, pixels
from paella.pipeline import build, read_paella, seeded
from paella.scores.evaluator import Evaluator
from paella.scores.preview import demo_captions


@on_every_rank
def evaluate(args: Evaluate) -> dict[str, Any]:
    saved = read_paella(args.model, args.tokenizer, args.text_encoders, args.ema_width)
    data, options = evaluation_data(saved, args.data, args.source)
    with open_world(args) as world:
        paella = build(saved, args.model, world.device, args.cpu_kernels)
        paella.sampling = replace(paella.sampling, **args.sampling())
        if data is None:
            options = replace(options, max_samples=args.num)  # the first scenes cover every caption
        open_held_out = partial(
            open_captioned,
            options=options,
            image_size=paella.side(),
            split="held_out",
            blank_captions=paella.is_unconditional or saved.config.get("text_dropout") == 1,
        )
        source = open_held_out(data)
        if isinstance(source, Cache):
            if not os.path.exists(source.origin):
                raise UserError(f"{data} holds tokens, not images. Give images with --data.")
            data = source.origin
            source = open_held_out(data)
        held_out = check_held_out(saved, data, source)

        scorer = _scorer(args, saved, source, paella.side(), world, is_demo=data is None)
        smoothing = saved.config.get("label_smoothing", 0.1)
        evaluator = Evaluator(paella, world, smoothing, is_demo=data is None)
        batches = scan(
            source,
            pixels(paella.side()),
            world,
            batch_size=args.batch_size,
            workers=args.workers,
            limit=args.num,
        )
        world.seed(args.seed, world.rank)
        search, generator = CopySearch(world), seeded(args.seed + world.rank, world.device)
        pictures = map(search.add, evaluator.pictures(batches, generator))
        if scorer is None:
            for _ in pictures:
                pass
        distances = {} if scorer is None else scorer.score(pictures)
        scores = evaluator.total()
        if args.copies:
            opener, squares = partial(_open_images, side=paella.side()), pixels(paella.side())
            scores |= copy_scores(search, saved, args.model, opener, squares, world)
        if data is None:
            unseen = demo_captions("unseen", min(72, args.num))
            drawn = paella.sample(unseen, seed=args.seed)
            scores["oracle_accuracy_unseen"] = oracle_accuracy(drawn, captions=unseen)
    how = {"data": source.name, "held_out": held_out, "sampling": asdict(paella.sampling)}
    how |= {key: getattr(args, key) for key in ("features", "feature_size", "reference")}
    how["precision"] = world.precision
    return record_evaluation(args.model, saved, scores | distances, how)


def _open_images(data: str | None, options: DataOptions, held_out: bool, side: int) -> Source:
    return open_captioned(data, options, side, "held_out" if held_out else "train")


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
