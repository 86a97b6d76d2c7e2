"""What `-sample` and `-export` add to gencore's shared commands."""

import os
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gencore import UserError
from gencore.command import to_json
from gencore.commands import (
    Card,
    DiffusersFolder,
    OnnxSampler,
    Output,
    checked_samples,
    load_model,
    opened,
    share_of,
    write_export,
)
from gencore.console import say
from gencore.data import DataOptions
from gencore.evaluation import ImageScorer
from gencore.overwriting import claim_chosen
from gencore.pictures import to_uint8
from gencore.processes import World, on_every_rank
from gencore.settings import sides
from seqaware_ddpm.config import Evaluation
from seqaware_ddpm.evaluate import make_scorer, own_batches, real_images, training_images
from seqaware_ddpm.flags import Export, Sample, checked_seeds
from seqaware_ddpm.method.noise_schedule import alpha_bars
from seqaware_ddpm.original.checkpoints import (
    as_snapshot,
    is_exported_settings,
    snapshot_epochs,
    snapshot_name,
    write_settings,
)
from seqaware_ddpm.original.diffusers import pipeline_files
from seqaware_ddpm.original.settings import STATISTICS, log_folder
from seqaware_ddpm.pipeline import Pipeline, clean_estimate, load

_EXAMPLE = """from diffusers import DDPMPipeline

pipeline = DDPMPipeline.from_pretrained(".")  # this folder, or its repository's name on the Hub
images = pipeline(batch_size=4, num_inference_steps={steps}).images"""
_MOST_STEPS_SHOWN = 50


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
    real = real_images(name, model.rendering.applied_to(DataOptions()), sizes.image_size)
    return make_scorer(real, settings, model.design, world)


def _append(line: str, log: str | None) -> None:
    if log:
        path = Path(log).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:  # other jobs may share this file
            file.write(line + "\n")


def export(args: Export) -> None:
    model, settings = load_model(args, load), Path(f"{args.out}.yml").expanduser()
    content: Any = _as_onnx(model) if args.format == "onnx" else None
    if args.format in ("original", "diffusers"):
        if model.design.model.architecture == "light":
            raise UserError(
                f"{args.model} has the architecture light, whose blocks neither the original nor "
                "diffusers has. Use --format safetensors."
            )
        sizes = model.design.model
        if sizes.is_padded() or (args.format == "original" and isinstance(sizes.image_size, str)):
            raise UserError(
                f"The code that reads --format {args.format} cannot draw this model's size of "
                f"{sizes.image_size}. Use --format safetensors or onnx."
            )
        if sizes.channels == 4 or model.design.channels:
            args.refuse_loss("the last step, from the network's channels to the pictures'")
        if model.guide is not None:
            args.refuse_loss("the model's guide, without which there is no autoguidance")
    if args.format == "diffusers":
        files = pipeline_files(model, model.design, model.betas)
        content = DiffusersFolder(files, _EXAMPLE.format(steps=min(len(model.betas), 100)))
    elif args.format == "original":
        diffusion, content = model.design.diffusion, as_snapshot(model)
        is_ours = diffusion.trained_betas or diffusion.prediction_type != "epsilon"
        if model.design.model.num_groups != 32 or is_ours:
            args.refuse_loss(
                "this model for the original's code, which has 32 groups in each norm, predicts "
                "the noise and knows only its five schedules"
            )
        claim_chosen([settings], args.overwrite, is_exported_settings)
    write_export(args, model.saved, content, _card(model, args))
    if args.format == "original":
        write_settings(model.design, model.saved.config.get("dataset"), settings)


def _as_onnx(model: Pipeline) -> OnnxSampler:
    network, guide, sampling = model.network, model.guide, model.design.sampler()
    signals, guided_times = alpha_bars(model.betas), model.guided_times(sampling)
    strong, weak = (model.noise_predictor(net) for net in (network, guide or network))

    def solve(denoise: Any, noise: Any) -> Tensor:
        def predictor(x: Tensor, t: Tensor) -> Tensor:
            time, signal = int(t), float(signals[t])
            clean = denoise(x, [time, signal, sampling.guidance if time < guided_times else 1])
            return (x - signal**0.5 * clean) / (1 - signal) ** 0.5

        return model.run_sampler(predictor, noise, sampling)

    def estimate(x: Tensor, level: Tensor) -> Tensor:
        time, signal, scale = level.unbind()
        t = time.long().expand(x.shape[0])
        error = torch.lerp(weak(x, t), strong(x, t), scale) if guided_times else strong(x, t)
        clean = clean_estimate(x, error, signal)
        return clean if sampling.sample_type in ("generalized", "ipndm") else clean.clamp(-1, 1)

    def finish(x0: Tensor) -> Tensor:
        return to_uint8(model.process.to_unit(x0))

    return OnnxSampler(network.image_shape, solve, estimate, finish, [model], {})


def _card(model: Pipeline, args: Export) -> Card:
    sizes, config = model.design.model, model.saved.config
    network = "a light UNet" if sizes.architecture == "light" else "DDPM's UNet"
    loss = ", trained with the sequence-aware loss" * bool(config.get("lamda"))
    height, width = sides(sizes.image_size)
    return Card(
        f"A diffusion model with {network}{loss}. It draws {width} × {height} pixels.",
        None if loss else {"Paper": "https://arxiv.org/abs/2006.11239"},
        'model.generate(num=4, pil=True)[0].save("sample.png")',
        partial(checked_samples, args, load, training_images, _draw),
    )


def _draw(model: Pipeline, count: int, _: object) -> Tensor:
    """In few steps, since an export may run on a CPU."""
    is_slow = model.design.sampler().timesteps > _MOST_STEPS_SHOWN
    sampler, steps = ("ipndm", 15) if is_slow else (None, None)
    return model.generate(num=count, steps=steps, sampler=sampler)
