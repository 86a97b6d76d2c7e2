"""`vqvae-hpu-eval`: scores of reconstructions."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

from gencore import UserError
from gencore.console import warn
from gencore.data import ImageTransform, Source, scan
from gencore.evaluation import ImageScorer
from gencore.processes import World, on_every_rank, open_world
from gencore.runs import SavedModel
from vqvae_hpu.commands import Evaluate
from vqvae_hpu.perceptual import Perceptual
from vqvae_hpu.scores import Scores
from vqvae_hpu.using import dataset_for, open_model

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

    held_out = _is_held_out(saved, source)
    if not held_out:
        warn("the model was trained on these images. Give others with --data.")
    about = {"data": source.name, "held_out": held_out, "image_size": vqvae.image_size}
    return {**results, **about, "step": saved.step}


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


def _is_held_out(saved: SavedModel, source: Source) -> bool:
    trained_on = saved.config.get("data")
    if trained_on is None:
        return True
    place = os.path.realpath(os.path.expanduser(source.name))
    if os.path.commonpath([place, os.path.realpath(trained_on)]) != os.path.realpath(trained_on):
        return True
    if source.split is None:
        return False
    asked = saved.config["source"]["split"]
    if asked is None and os.path.isdir(os.path.join(place, "validation-segmentation")):
        return False  # ImageNet-S is trained on whole
    is_trained_folder = os.path.basename(trained_on) == source.split
    return not (is_trained_folder or source.split.startswith(asked or "train"))
