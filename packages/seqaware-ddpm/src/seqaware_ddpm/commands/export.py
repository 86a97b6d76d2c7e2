"""`seqaware-ddpm-export`: the averaged weights, for this package, the original or diffusers."""

from pathlib import Path

from gencore import UserError
from gencore.console import say, warn
from gencore.overwriting import claim_chosen
from gencore.runs import export_diffusers, export_model, export_torch
from seqaware_ddpm.commands.arguments import Export
from seqaware_ddpm.compat.checkpoints import as_snapshot, is_exported_settings, write_settings
from seqaware_ddpm.compat.diffusers import pipeline_files
from seqaware_ddpm.pipeline import build, read_ddpm


def export(args: Export) -> None:
    saved = read_ddpm(args.model, args.config, args.ema_width)
    model = build(saved, args.model, "cpu")
    if args.format != "safetensors" and model.patch_size > 1:
        raise UserError(
            f"{args.model} has a `patch_size` of {model.patch_size}, and the UNets of the original "
            "and of diffusers read single pixels. Use --format safetensors."
        )
    if args.format == "diffusers":
        files = pipeline_files(model, model.design, model.betas)
        out = export_diffusers(files, saved, args.out, args.model, overwrite=args.overwrite)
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
        out = export_torch(
            as_snapshot(model), saved, args.out, args.model, overwrite=args.overwrite
        )
        write_settings(model.design, saved.config.get("dataset"), settings)
    else:
        out = export_model(saved, args.out, args.model, overwrite=args.overwrite)
    say(f"Wrote {out}.")
