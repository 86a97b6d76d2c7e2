"""`prior-eval`: scores on held-out pairs."""

from typing import Any

from gencore.encoders import share_space
from gencore.processes import open_world
from gencore.runs import check_held_out, evaluation_data, record_evaluation
from prior.commands.arguments import Evaluate
from prior.pipeline import build, read_prior
from prior.scores.evaluator import score
from prior.scores.gallery import gallery_for


def evaluate(args: Evaluate) -> dict[str, Any]:
    saved = read_prior(args.model, args.ema_width)
    data, options = evaluation_data(saved, args.data, args.source)
    with open_world(args.machine()) as world:
        names = {"text_encoder": args.text_encoder, "image_encoder": args.image_encoder}
        prior = build(saved, args.model, world.device, **names)
        gallery, pairs = gallery_for(prior, data, options, world, args.num, args.workers)
        text_name, image_name = pairs.space.text_encoder, pairs.space.image_encoder
        shared = bool(text_name and image_name and share_space(text_name, image_name))
        scores = score(prior, prior.space, gallery, args, is_demo=data is None, shared_space=shared)

    held_out = check_held_out(saved, data, pairs.source)
    count = len(gallery.keys)
    how = {"data": pairs.source.name, "held_out": held_out, "pairs": count, "sample_count": count}
    how |= {"sampler": args.sampler, "steps": args.steps, "guidance": args.guidance}
    how["precision"] = world.precision
    return record_evaluation(args.model, saved, scores, how)
