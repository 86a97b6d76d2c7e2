"""`seqaware-ddpm-eval`: FID, KID, precision and recall, or the demo's oracle."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from gencore import UserError
from gencore.data import Source
from gencore.evaluation import CopySearch
from gencore.processes import on_every_rank, open_world
from gencore.runs import SavedModel, copy_scores, record_evaluation, recorded_options
from gencore.settings import updated
from seqaware_ddpm.commands.arguments import Evaluate, choose_seeds
from seqaware_ddpm.config import Evaluation
from seqaware_ddpm.data.images import Squares, open_images
from seqaware_ddpm.pipeline import build, read_ddpm
from seqaware_ddpm.presets import PRESETS
from seqaware_ddpm.scores.evaluator import make_scorer, open_reference, oracle_scores


@on_every_rank
def evaluate(args: Evaluate) -> dict[str, Any]:
    with open_world(args) as world:
        saved = read_ddpm(args.model, args.config, args.ema_width)
        model = build(saved, args.model, world.device, args.cpu_kernels)
        sampling, settings = args.sampling(model.design), _settings(saved, args)
        model.check_sampler(sampling)
        seeds = choose_seeds(args.seed or 0, settings.num)
        search = CopySearch(world)
        batches = (search.add(images) for _, images in model.sample_share(seeds, sampling, world))
        reference = _reference(saved, args, settings, model.image_size)
        how: dict[str, Any] = {"precision": world.precision}
        if reference is None:
            if args.features or args.feature_size or args.reference_count:
                raise UserError("The demo is scored by its oracle. For a distance, give --data.")
            scores = oracle_scores(batches, world)
        else:
            scores = make_scorer(reference, settings, model.design.model, world).score(batches)
            how |= {"reference": str(reference), "feature_size": settings.feature_size}
            if isinstance(reference, Source):
                how |= {"reference": reference.name, "split": reference.split}
        if args.copies:
            squares = Squares(model.image_size, channels=model.in_channels)
            scores |= copy_scores(
                search,
                saved,
                args.model,
                lambda data, options, held_out: open_images(data, options, squares.size, held_out),
                squares,
                world,
            )
    sampler = {name: value for name, value in asdict(sampling).items() if name != "batch_size"}
    return record_evaluation(args.model, saved, scores, sampler | how)


def _settings(saved: SavedModel, args: Evaluate) -> Evaluation:
    settings = updated(
        Evaluation(), saved.config.get("evaluation", PRESETS["original"]["evaluation"])
    )
    # A recorded size or count belongs to the features or the number of samples beside it.
    if args.features:
        settings = replace(settings, features=args.features, feature_size=None)
    if args.num:
        settings = replace(settings, num=args.num, reference_count=None)
    given = {"feature_size": args.feature_size, "reference_count": args.reference_count}
    return updated(settings, {name: value for name, value in given.items() if value})


def _reference(
    saved: SavedModel, args: Evaluate, settings: Evaluation, size: int
) -> Source | Path | None:
    """None for a model of the demo's scenes."""
    if args.data:
        return open_reference(args.data, args.source, size)
    if recorded := settings.reference or saved.config.get("data"):
        options = args.source if settings.reference else recorded_options(saved, args.source)
        return open_reference(recorded, options, size)
    if saved.config.get("preset") == "demo":
        return None
    raise UserError(
        f"{args.model} does not record its data. Give real images, or an .npz file with their "
        "mu and sigma, with --data."
    )
