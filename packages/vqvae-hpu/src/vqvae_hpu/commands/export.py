"""`vqvae-hpu-export`: the weights as one file, or as a folder for diffusers."""

from collections.abc import Mapping
from typing import Any

from gencore import UserError
from gencore.console import say, warn
from gencore.runs import SavedModel, export_diffusers, export_model, export_torch
from vqvae_hpu.commands.arguments import Export
from vqvae_hpu.compat.diffusers import vq_model_config, vq_model_weights
from vqvae_hpu.config import beyond_single_scale
from vqvae_hpu.method.scales import PUBLISHED
from vqvae_hpu.pipeline import build, read_tokenizer, with_scales

# What VAR's class has no argument for.
_FIXED_IN_VAR = {"ch_mult": [1, 1, 2, 2, 4], "num_res_blocks": 2, "mask_mode": "none"}
# What the shapes of bare weights cannot tell, and what `load` then assumes.
_UNRECORDED = {"v_patch_nums": list(PUBLISHED), "using_znorm": False, "quant_resi": 0.5}


def export(args: Export) -> None:
    saved = read_tokenizer(args.model, args.ema_width)
    saved = with_scales(saved, args.model, args.image_size, args.v_patch_nums)
    if args.format == "diffusers":
        _write_vq_model(saved, args)
        return
    vqvae, shape = build(saved, args.model), saved.description
    if args.format == "safetensors":
        out = export_model(saved, args.out, args.model, overwrite=args.overwrite)
        say(f"Wrote {out}.")
        return
    misfits = _differences(shape, _FIXED_IN_VAR)
    if misfits and args.format == "var":
        raise UserError(
            f"VAR's class cannot hold a model with {misfits}. Train with --preset original "
            "--mask-mode none, or from VAR's weights; or use --format original or safetensors."
        )
    out = export_torch(vqvae.state_dict(), saved, args.out, args.model, overwrite=args.overwrite)
    if unrecorded := _differences(shape, _UNRECORDED):
        warn(f"this format cannot record {unrecorded}. Whoever loads it must be told.")
    arguments = ", ".join(f"{k}={v}" for k, v in shape.items() if k not in _FIXED_IN_VAR)
    how = f"VAR's class cannot hold {misfits}" if misfits else f"In VAR: VQVAE({arguments})"
    say(f"Wrote {out}. {how}.")


def _write_vq_model(saved: SavedModel, args: Export) -> None:
    shape = saved.description
    if misfits := beyond_single_scale(shape):
        raise UserError(
            f"diffusers' VQModel cannot hold a model with {misfits}. Train one that it can with "
            "vqvae-hpu-train --single-scale, or use --format safetensors."
        )
    weights = vq_model_weights(build(saved, args.model).state_dict(), len(shape["ch_mult"]))
    files = {"config.json": vq_model_config(shape), "diffusion_pytorch_model.safetensors": weights}
    folder = export_diffusers(files, saved, args.out, args.model, overwrite=args.overwrite)
    say(f"Wrote {folder}. Give it to paella-train as --tokenizer, or to VQModel.from_pretrained.")


def _differences(shape: Mapping[str, Any], usual: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} {shape[key]}" for key in usual if shape[key] != usual[key])
