"""`seqaware-ddpm-export`: the averaged weights, for us, the original, diffusers or ONNX."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gencore import UserError
from gencore.commands import (
    Card,
    DiffusersFolder,
    OnnxSampler,
    checked_samples,
    load_model,
    write_export,
)
from gencore.overwriting import claim_chosen
from seqaware_ddpm.evaluate import training_images
from seqaware_ddpm.flags import Export
from seqaware_ddpm.method.noise_schedule import alpha_bars
from seqaware_ddpm.original.checkpoints import as_snapshot, is_exported_settings, write_settings
from seqaware_ddpm.original.diffusers import pipeline_files
from seqaware_ddpm.pipeline import Pipeline, as_bytes, clean_estimate, load

_EXAMPLE = """from diffusers import DDPMPipeline

pipeline = DDPMPipeline.from_pretrained(".")  # this folder, or its repository's name on the Hub
images = pipeline(batch_size=4, num_inference_steps={steps}).images"""
_MOST_STEPS_SHOWN = 50


def export(args: Export) -> None:
    model, settings = load_model(args, load), Path(f"{args.out}.yml").expanduser()
    content: Any = _as_onnx(model) if args.format == "onnx" else None
    if args.format in ("original", "diffusers"):
        if model.design.model.architecture == "light":
            raise UserError(
                f"{args.model} has the architecture light, whose blocks neither the original nor "
                "diffusers has. Use --format safetensors."
            )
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
        return as_bytes(model.process.to_unit(x0))

    shape = network.in_channels, network.image_size, network.image_size
    return OnnxSampler(shape, solve, estimate, finish, [model], {})


def _card(model: Pipeline, args: Export) -> Card:
    sizes, config = model.design.model, model.saved.config
    network = "a light UNet" if sizes.architecture == "light" else "DDPM's UNet"
    loss = ", trained with the sequence-aware loss" * bool(config.get("lamda"))
    side = sizes.image_size
    return Card(
        f"A diffusion model with {network}{loss}. It draws {side} × {side} pixels.",
        None if loss else {"Paper": "https://arxiv.org/abs/2006.11239"},
        'model.generate(num=4, pil=True)[0].save("sample.png")',
        partial(checked_samples, args, load, training_images, _draw),
    )


def _draw(model: Pipeline, count: int, _: object) -> Tensor:
    """In few steps, since an export may run on a CPU."""
    is_slow = model.design.sampler().timesteps > _MOST_STEPS_SHOWN
    sampler, steps = ("ipndm", 15) if is_slow else (None, None)
    return model.generate(num=count, steps=steps, sampler=sampler)
