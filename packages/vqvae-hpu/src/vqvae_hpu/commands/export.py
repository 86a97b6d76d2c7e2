"""`vqvae-hpu-export`: the weights as one file, or as a folder for diffusers."""

from collections.abc import Mapping
from typing import Any

from PIL import Image

from gencore import UserError
from gencore.console import say, warn
from gencore.data import ImageTransform, scan
from gencore.demo import Scenes
from gencore.pictures import grid
from gencore.runs import SavedModel, export_diffusers, export_model, export_torch
from vqvae_hpu.commands.arguments import Export
from vqvae_hpu.config import beyond_single_scale
from vqvae_hpu.method.scales import PUBLISHED
from vqvae_hpu.method.vqvae import VQVAE
from vqvae_hpu.original.diffusers import for_diffusers
from vqvae_hpu.pipeline import AS_IN_VAR, build, read_tokenizer, with_scales
from vqvae_hpu.scores.evaluator import stages

# What VAR's class has no argument for.
_FIXED_IN_VAR = {"ch_mult": [1, 1, 2, 2, 4], "num_res_blocks": 2, "mask_mode": "none"}
# What the shapes of bare weights cannot tell, and what `load` then assumes.
_UNRECORDED = {"v_patch_nums": list(PUBLISHED), "using_znorm": False, "quant_resi": 0.5}
_START = """import torch
from diffusers import {kind}

model = {kind}.from_pretrained(".")  # this folder, or its repository's name on the Hub
images = torch.rand(1, 3, {{size}}, {{size}}) * 2 - 1  # pixels in [-1, 1]
latents = model.encode(images).{latents}
images = model.decode(latents).sample"""
_EXAMPLES = {
    "VQModel": _START.format(kind="VQModel", latents="latents"),
    "AutoencoderKL": _START.format(kind="AutoencoderKL", latents="latent_dist.sample()"),
}


def export(args: Export) -> None:
    saved = read_tokenizer(args.model, args.ema_width)
    saved = with_scales(saved, args.model, args.image_size, args.v_patch_nums)
    if args.format == "diffusers":
        _write_for_diffusers(saved, args)
        return
    vqvae, shape = build(saved, args.model), saved.description
    if args.format == "safetensors":
        out = export_model(saved, args.out, args.model, overwrite=args.overwrite)
        say(f"Wrote {out}.")
        return
    if foreign := _differences(AS_IN_VAR | shape, AS_IN_VAR):
        raise UserError(
            f"The code of VAR and ControlVAR has no layers for a model with {foreign}. Use "
            "--format safetensors or diffusers."
        )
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


def _write_for_diffusers(saved: SavedModel, args: Export) -> None:
    shape = saved.description
    if misfits := beyond_single_scale(shape):
        raise UserError(
            f"diffusers' VQModel cannot hold a model with {misfits}. Train one that it can with "
            "vqvae-hpu-train --single-scale, or use --format safetensors."
        )
    vqvae = build(saved, args.model)
    config, weights = for_diffusers(vqvae, shape)
    files = {"config.json": config, "diffusion_pytorch_model.safetensors": weights}
    example = _EXAMPLES[config["_class_name"]].format(size=vqvae.image_size)
    folder = export_diffusers(
        files,
        saved,
        args.out,
        args.model,
        overwrite=args.overwrite,
        example=example,
        draw=lambda: _scenes_and_reconstructions(vqvae),
    )
    takers = "mdt-latent-train as --codec"
    takers += "" if shape.get("continuous") else ", to paella-train as --tokenizer"
    say(f"Wrote {folder}. Give it to {takers}, or to {config['_class_name']}.from_pretrained.")


def _scenes_and_reconstructions(vqvae: VQVAE) -> Image.Image:
    """The demo's scenes, since a card is public and the training images may not be."""
    batch = next(scan(Scenes(count=6), ImageTransform(vqvae.image_size), batch_size=6))
    rows = stages(vqvae, batch).transpose(0, 1).flatten(0, 1)
    return grid(rows, columns=6, row_labels=["a synthetic scene", "its reconstruction"])


def _differences(shape: Mapping[str, Any], usual: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} {shape[key]}" for key in usual if shape[key] != usual[key])
