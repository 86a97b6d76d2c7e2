"""`seqaware-ddpm-sample`: a grid, or a folder of images with an optional score."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from gencore import UserError
from gencore.command import to_json
from gencore.commands import Output, opened, share_of
from gencore.console import say
from gencore.data import DataOptions
from gencore.evaluation import ImageScorer
from gencore.processes import World, on_every_rank
from seqaware_ddpm.config import Evaluation
from seqaware_ddpm.evaluate import make_scorer, own_batches, real_images
from seqaware_ddpm.flags import Sample, checked_seeds
from seqaware_ddpm.original.checkpoints import snapshot_epochs, snapshot_name
from seqaware_ddpm.original.settings import STATISTICS, log_folder
from seqaware_ddpm.pipeline import Pipeline, load


@on_every_rank
def sample(args: Sample) -> None:
    seeds = checked_seeds(args.choose_seeds(1, 1 if args.init_image else 64)[1])
    args = replace(args, model=_origin(args), out=_destination(args))
    output = Output(args, len(seeds), [args.reference])
    with opened(args, load) as (model, world):
        model.check_sampler(sampling := args.sampling(model.design))
        scorer = _scorer(args, model, world, len(seeds))
        spacing = "karras" if sampling.sample_type == "ipndm" else sampling.skip_type
        steps = f"{sampling.timesteps} {spacing} steps of {sampling.sample_type}"
        steps += f", eta {sampling.eta:g}" if sampling.sample_type == "generalized" else ""
        say(f"Drawing {len(seeds):,} images, with {steps}.")
        batches = own_batches(model, seeds, sampling, world, output.edit)
        if args.frames:
            options = {"frames": args.frames, "init_image": output.edit, **asdict(sampling)}
            frames: Any = share_of(model.generate(seed=seeds, **options), world)
            batches = iter([frames])
        rows = ({"file_name": f"{seed:06d}.png", "seed": seed} for seed in seeds)
        score = scorer.score if scorer else None
        if scores := output.write(batches, rows, world, settings=asdict(sampling), score=score):
            say(line := f"{output.path} ({steps}): {to_json(scores)}")
            world.on_main(lambda: _append(line, args.fid_log or ("fid.txt" if args.doc else None)))


def _origin(args: Sample) -> str:
    if args.model and args.doc is not None:
        raise UserError("MODEL and --doc both name a model. Give one of them.")
    if not args.model and args.doc is None:
        raise UserError("Name a model: a run folder, a file, or a run under EXP/logs with --doc.")
    origin = args.model or log_folder(args.exp, args.doc)
    if args.ckpt_id is None:
        return origin
    folder = Path(origin).expanduser()
    if args.ckpt_id not in (epochs := snapshot_epochs(folder)):
        way_out = f"Choose --ckpt-id from {epochs}" if epochs else "Leave out --ckpt-id"
        raise UserError(f"There is no {folder / snapshot_name(args.ckpt_id)}. {way_out}.")
    return str(folder / snapshot_name(args.ckpt_id))


def _destination(args: Sample) -> str:
    if args.out and args.image_folder:
        raise UserError("--out and --image-folder both name the output. Give one of them.")
    if not args.out and args.doc is None and args.image_folder is None:
        raise UserError("Give --out: x.png for a grid, or a folder for a file per image.")
    return args.out or os.path.join(args.exp, "image_samples", args.image_folder or "images", "")


def _scorer(args: Sample, model: Pipeline, world: World, count: int) -> ImageScorer | None:
    name, config, sizes = args.reference, model.saved.config, model.design.model
    if name is None and (args.doc or args.fid_log):
        usual = STATISTICS.get(config.get("category") or config.get("dataset") or "")
        if usual and os.path.exists(usual):
            name = usual
        elif args.fid_log:
            raise UserError(
                f"--fid-log needs the statistics of real images, and {usual or 'their file'} is "
                "not there. Give real images, or a file with mu and sigma, with --reference."
            )
        else:
            say(f"No FID: {usual or 'a file of statistics'} is not there. Give --reference.")
    if name is None:
        if (args.features or args.feature_size) and not args.doc:
            raise UserError("--features and --feature-size are for a score. Give --reference too.")
        return None
    if count < 2:
        raise UserError("A score needs at least 2 images. Ask for more.")
    features = args.features or "inception"
    settings = Evaluation(num=count, features=features, feature_size=args.feature_size)
    return make_scorer(real_images(name, DataOptions(), sizes.image_size), settings, sizes, world)


def _append(line: str, log: str | None) -> None:
    if log:
        path = Path(log).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:  # other jobs may share this file
            file.write(line + "\n")
