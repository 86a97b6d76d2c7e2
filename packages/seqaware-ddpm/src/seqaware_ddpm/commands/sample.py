"""`seqaware-ddpm-sample`: a grid, or a folder of images with an optional score."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from gencore import UserError
from gencore.command import to_json
from gencore.console import say
from gencore.data import DataOptions
from gencore.editing import Edit
from gencore.evaluation import ImageScorer
from gencore.outputs import output_kind, save_grid, save_image
from gencore.overwriting import claim_samples, claim_typed
from gencore.processes import World, on_every_rank, open_world
from gencore.runs import SavedModel
from seqaware_ddpm.commands.arguments import Sample, choose_seeds
from seqaware_ddpm.config import Evaluation
from seqaware_ddpm.original.checkpoints import snapshot_epochs, snapshot_name
from seqaware_ddpm.original.settings import STATISTICS, log_folder
from seqaware_ddpm.pipeline import Diffuser, build, read_ddpm
from seqaware_ddpm.scores.evaluator import make_scorer, open_reference


@on_every_rank
def sample(args: Sample) -> None:
    if args.seeds and (args.seed is not None or args.num):
        raise UserError("--seeds stands for --seed and --num. Give either it or them.")
    seeds = choose_seeds(args.seed or 0, args.num or (1 if args.init_image else 64), args.seeds)
    origin, (out, is_grid) = _origin(args), _destination(args, len(seeds))
    edit = Edit.open(args, shown=len(seeds) if is_grid else 1)
    with open_world(args) as world:
        saved = read_ddpm(origin, args.config, args.ema_width)
        model = build(saved, origin, world.device, args.cpu_kernels)
        sampling = args.sampling(model.design)
        model.check_sampler(sampling)
        scorer = _scorer(args, saved, model, world, len(seeds))
        world.on_main(lambda: _claim(out, is_grid, seeds, args))
        spacing = "karras" if sampling.sample_type == "ipndm" else sampling.skip_type
        steps = f"{sampling.timesteps} {spacing} steps of {sampling.sample_type}"
        steps += f", eta {sampling.eta:g}" if sampling.sample_type == "generalized" else ""
        say(f"Drawing {len(seeds):,} images, with {steps}.")

        batches: Iterable[Tensor]
        if is_grid:
            images = model.sample_all(seeds, sampling, world, edit)
            shown = torch.stack([edit.finish(image) for image in images]) if edit else images
            world.on_main(lambda: save_grid(shown, out, framed=edit is None))
            batches = [images] if world.is_main else []
        else:
            batches = _saved(model.sample_share(seeds, sampling, world, edit), out, edit)
        if scorer is None:
            for _ in batches:
                pass
        else:
            line = f"{out} ({steps}): {to_json(scorer.score(batches))}"
            say(line)
            world.on_main(lambda: _append(line, args.fid_log or ("fid.txt" if args.doc else None)))
    say(f"Wrote {out}.")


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


def _destination(args: Sample, count: int) -> tuple[Path, bool]:
    """Where to write, and whether that is one grid."""
    if args.out and args.image_folder:
        raise UserError("--out and --image-folder both name the output. Give one of them.")
    if not args.out:
        if args.doc is None and args.image_folder is None:
            raise UserError("Give --out: x.png for a grid, or a folder for a file per image.")
        return Path(args.exp, "image_samples", args.image_folder or "images").expanduser(), False
    return Path(args.out).expanduser(), output_kind(args.out, count) == "grid"


def _claim(out: Path, is_grid: bool, seeds: Sequence[int], args: Sample) -> None:
    inputs = [args.init_image, args.mask]
    if is_grid:
        claim_typed(out, "picture", args.overwrite, [args.reference, *inputs])
    else:
        claim_samples(out, (f"{seed:06d}.png" for seed in seeds), args.overwrite, inputs)


def _scorer(
    args: Sample, saved: SavedModel, model: Diffuser, world: World, count: int
) -> ImageScorer | None:
    name = args.reference
    if name is None and (args.doc or args.fid_log):
        usual = STATISTICS.get(saved.config.get("category") or saved.config.get("dataset") or "")
        if usual and os.path.exists(usual):
            name = usual
        elif args.fid_log:
            raise UserError(
                f"--fid-log needs the statistics of real images, and {usual or 'their file'} is "
                "not there. Give real images, or a file with mu and sigma, with --reference."
            )
        else:
            say(
                f"No FID: {usual or 'a file of statistics'} is not there, and no --reference given."
            )
    if name is None:
        if (args.features or args.feature_size) and not args.doc:
            raise UserError("--features and --feature-size are for a score. Give --reference too.")
        return None
    if count < 2:
        raise UserError("A score needs at least 2 images. Ask for more.")
    settings = Evaluation(
        num=count, features=args.features or "inception", feature_size=args.feature_size
    )
    reference = open_reference(name, DataOptions(), model.image_size)
    return make_scorer(reference, settings, model.design.model, world)


def _saved(
    batches: Iterable[tuple[Sequence[int], Tensor]], folder: Path, edit: Edit | None
) -> Iterator[Tensor]:
    for seeds, images in batches:
        for seed, image in zip(seeds, images.cpu(), strict=True):
            save_image(edit.finish(image) if edit else image, folder / f"{seed:06d}.png")
        yield images


def _append(line: str, log: str | None) -> None:
    if log:
        path = Path(log).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:  # other jobs may share this file
            file.write(line + "\n")
