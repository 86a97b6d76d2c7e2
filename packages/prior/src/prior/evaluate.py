"""`prior-eval`: scores on held-out pairs."""

from dataclasses import replace
from typing import Any

from gencore.data import DataOptions
from gencore.encoders import share_space
from gencore.processes import World, open_world
from gencore.runs import check_held_out, evaluation_data
from gencore.settings import MachineConfig
from prior.commands import Evaluate
from prior.gallery import Gallery
from prior.pairs import Pairs, open_pairs
from prior.scores import score
from prior.setup import require_widths
from prior.trained import TrainedPrior, build, read_prior


def evaluate(args: Evaluate) -> dict[str, Any]:
    saved = read_prior(args.model, args.ema_width)
    data, options = evaluation_data(saved, args.data, args.source)
    with open_world(MachineConfig(device=args.device)) as world:
        names = {"text_encoder": args.text_encoder, "image_encoder": args.image_encoder}
        prior = build(saved, args.model, world.device, **names)
        gallery, pairs = gallery_for(prior, data, options, world, args.num, args.workers)
        text_name, image_name = pairs.space.text_encoder, pairs.space.image_encoder
        shared = bool(text_name and image_name and share_space(text_name, image_name))
        scores = score(prior, prior.space, gallery, args, is_demo=data is None, shared_space=shared)

    held_out = check_held_out(saved, data, pairs.source)
    about = {"data": pairs.source.name, "held_out": held_out, "pairs": len(gallery.keys)}
    return {**scores, **about, **saved.about(), "guidance": args.guidance}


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
