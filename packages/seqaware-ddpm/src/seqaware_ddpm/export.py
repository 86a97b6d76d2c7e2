"""`seqaware-ddpm-export`: the averaged weights, for this package, the original or diffusers."""

from pathlib import Path

from PIL import Image

from gencore import UserError
from gencore.commands import DiffusersFolder, load_model, write_export
from gencore.console import say, warn
from gencore.overwriting import claim_chosen
from gencore.pictures import grid
from seqaware_ddpm.flags import Export
from seqaware_ddpm.original.checkpoints import as_snapshot, is_exported_settings, write_settings
from seqaware_ddpm.original.diffusers import pipeline_files
from seqaware_ddpm.pipeline import Pipeline, load

_EXAMPLE = """from diffusers import DDPMPipeline

pipeline = DDPMPipeline.from_pretrained(".")  # this folder, or its repository's name on the Hub
images = pipeline(batch_size=4, num_inference_steps={steps}).images"""
_MOST_STEPS_SHOWN = 50


def export(args: Export) -> None:
    model = load_model(args, load)
    if args.format != "safetensors" and model.design.model.architecture == "light":
        raise UserError(
            f"{args.model} has the architecture light, whose blocks neither the original nor "
            "diffusers has. Use --format safetensors."
        )
    if args.format != "safetensors" and model.guide is not None:
        warn(f"the format {args.format} cannot hold a guide, so it samples without autoguidance.")
        model.guide = None
    if args.format == "diffusers":
        files = pipeline_files(model, model.design, model.betas)
        example = _EXAMPLE.format(steps=min(len(model.betas), 100))
        write_export(args, model.saved, DiffusersFolder(files, example, lambda: _samples(model)))
    elif args.format == "original":
        diffusion = model.design.diffusion
        is_ours = diffusion.trained_betas or diffusion.prediction_type != "epsilon"
        if model.design.model.num_groups != 32 or is_ours:
            warn(
                "the original's code has 32 groups in each norm, predicts the noise and knows "
                "only its five schedules, so it must be changed to run this model."
            )
        settings = Path(f"{args.out}.yml").expanduser()
        claim_chosen([settings], args.overwrite, is_exported_settings)
        write_export(args, model.saved, as_snapshot(model))
        write_settings(model.design, model.saved.config.get("dataset"), settings)
    else:
        write_export(args, model.saved)


def _samples(model: Pipeline) -> Image.Image:
    """Few, and in few steps, since an export runs on the CPU."""
    say("Drawing samples for the model card.")
    is_slow = model.design.sampler().timesteps > _MOST_STEPS_SHOWN
    sampler, steps = ("ipndm", 15) if is_slow else (None, None)
    count = 9 if model.network.image_size <= 64 else 4
    return grid(model.generate(num=count, steps=steps, sampler=sampler))
