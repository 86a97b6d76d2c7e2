"""`vqvae-hpu-eval`: scores of reconstructions."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

from gencore import UserError
from gencore.console import warn
from gencore.data import ImageTransform, scan
from gencore.evaluation import ImageScorer
from gencore.processes import World, on_every_rank, open_world
from gencore.runs import check_held_out, record_evaluation
from vqvae_hpu.commands.arguments import Evaluate
from vqvae_hpu.commands.inputs import dataset_for, open_model
from vqvae_hpu.data.perceptual import Perceptual
from vqvae_hpu.scores.evaluator import Scores

T = TypeVar("T")

_WAYS_OUT = "Or use --perceptual-net timm/resnet18.a1_in1k, or none."


@on_every_rank
def evaluate(args: Evaluate) -> dict[str, Any]:
    vqvae, saved = open_model(args)
    with open_world(args) as world:
        dataset = dataset_for(vqvae, saved, args, held_out=True)
        source, is_demo = dataset.source, dataset.transform.layout == "demo"

        def make_scorer(features: str) -> ImageScorer:
            return ImageScorer(
                features,
                source,
                world,
                image_size=vqvae.image_size,
                reference_count=args.num,
                feature_size=args.feature_size,
                batch_size=args.batch_size,
                transform=cast(ImageTransform, replace(dataset.transform, masks=False)),
            )

        nets, features = ("none", "demo") if is_demo else ("vgg", "inception")
        perceptual = _optional(
            lambda net: Perceptual(net, _WAYS_OUT), args.perceptual_net, nets, world
        )
        scorer = _optional(make_scorer, args.features, features, world)
        scores = Scores(vqvae.to(world.device), world, perceptual, is_demo=is_demo)
        batches = scan(
            source,
            dataset.transform,
            world,
            batch_size=args.batch_size,
            workers=args.workers,
            limit=args.num,
        )
        decoded = map(scores.add, batches)
        distances = scorer.score(decoded) if scorer else {}
        for _ in decoded:  # without a scorer, nothing has drawn on them yet
            pass
        results = {**scores.total(), **distances}

    is_trained_whole = dataset.transform.layout == "imagenetS"
    held_out = check_held_out(saved, source.name, source, every_split=is_trained_whole)
    about = {"data": source.name, "held_out": held_out, "image_size": vqvae.image_size}
    about |= {key: getattr(args, key) for key in ("features", "feature_size", "perceptual_net")}
    about["precision"] = world.precision
    return record_evaluation(args.model, saved, results, about)


def _optional(make: Callable[[str], T], asked: str | None, usual: str, world: World) -> T | None:
    """A network that was asked for must load. Without the usual one, its score is left out."""
    if (asked or usual) == "none":
        return None
    made = None
    try:
        made = make(asked or usual)
    except UserError as error:
        if asked:
            raise
        warn(f"the scores from {usual} are left out. {error}")
    return None if world.any(made is None) else made
