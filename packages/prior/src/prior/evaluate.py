"""`prior-eval`: scores on held-out pairs."""

import os
from dataclasses import replace
from typing import Any

from gencore import UserError
from gencore.console import warn
from gencore.data import Cache, DataOptions, is_cache
from gencore.encoders import share_space
from gencore.processes import World, open_world
from gencore.runs import SavedModel
from gencore.settings import MachineConfig
from gencore.settings.schema import updated
from prior.commands import Evaluate
from prior.gallery import Gallery
from prior.pairs import Pairs, open_pairs
from prior.scores import score
from prior.setup import require_widths
from prior.trained import TrainedPrior, build, read_prior


def evaluate(args: Evaluate) -> dict[str, Any]:
    saved = read_prior(args.model)
    data, options = args.data or _training_data(saved, args.model), args.source
    if options == DataOptions():  # read it as the training data was read, but all of it
        options = replace(updated(options, saved.config.get("source", {})), split=None)
        options = replace(options, max_samples=None)
    with open_world(MachineConfig(device=args.device)) as world:
        names = {"text_encoder": args.text_encoder, "image_encoder": args.image_encoder}
        prior = build(saved, args.model, world.device, **names)
        gallery, pairs = gallery_for(prior, data, options, world, args.num, args.workers)
        text_name, image_name = pairs.space.text_encoder, pairs.space.image_encoder
        shared = bool(text_name and image_name and share_space(text_name, image_name))
        scores = score(prior, prior.space, gallery, args, is_demo=data is None, shared_space=shared)

    held_out = _is_held_out(saved, data, getattr(pairs.source, "split", None))
    if not held_out:
        warn("these are the pairs that the model was trained on. Give others with --data.")
    about = {"data": pairs.source.name, "held_out": held_out, "pairs": len(gallery.keys)}
    return {**scores, **about, "step": saved.step, "guidance": args.guidance}


def gallery_for(
    prior: TrainedPrior,
    data: str | None,
    options: DataOptions,
    world: World,
    limit: int,
    workers: int,
) -> tuple[Gallery, Pairs]:
    """Pairs in the model's space, from the held-out split where the data has one."""
    alone = World(device=world.device, kind=world.kind)
    if data is None:
        options = replace(options, max_samples=limit)  # the first scenes cover every caption
    pairs = open_pairs(data, options, prior.space, alone, split="held_out")
    require_widths(prior.sizes(), pairs)
    return Gallery.collect(pairs.scan(alone, limit, workers)), pairs


def _training_data(saved: SavedModel, name: str) -> str | None:
    """None for the demo. A cache stands for its origin, where that has other splits to offer."""
    if "data" not in saved.config:
        raise UserError(f"{name} does not record its data. Give held-out pairs with --data.")
    data = saved.config["data"]
    if data is not None and is_cache(data):
        cache = Cache(data)
        return cache.origin if cache.split and os.path.exists(cache.origin) else data
    return data


def _is_held_out(saved: SavedModel, data: str | None, split: str | None) -> bool:
    trained_on = saved.config.get("data")
    if data is None or trained_on is None:
        return True
    places = [trained_on, Cache(trained_on).origin] if is_cache(trained_on) else [trained_on]
    if os.path.realpath(data) not in map(os.path.realpath, places):
        return True
    trained_split = saved.config["source"]["split"] or "train"
    return split is not None and not split.startswith(trained_split) and not is_cache(data)
