"""What `-export` and `-prepare` add to gencore's shared commands."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from gencore import UserError
from gencore.commands import Card, DiffusersFolder, load_model, preparing, write_export
from gencore.console import say
from gencore.data import ImageTransform, look_of, picture_recipe, scan, write_cache
from gencore.data.formats import digest
from gencore.demo import Scenes
from gencore.pictures import grid, with_channels
from gencore.processes import on_every_rank
from vqvae_hpu.config import beyond_single_scale
from vqvae_hpu.data.transforms import images_and_masks
from vqvae_hpu.flags import Export, Prepare
from vqvae_hpu.method.scales import PUBLISHED
from vqvae_hpu.original.diffusers import for_diffusers
from vqvae_hpu.pipeline import AS_IN_VAR, PACKAGE, Pipeline, load
from vqvae_hpu.reconstruct import dataset_for

# What VAR's class has no argument for.
_FIXED_IN_VAR = {"ch_mult": [1, 1, 2, 2, 4], "num_res_blocks": 2, "mask_mode": "none"}
# What the shapes of bare weights cannot tell, and what `load` then assumes.
_UNRECORDED = {"v_patch_nums": list(PUBLISHED), "using_znorm": False, "quant_resi": 0.5}
_USE = """
from gencore.demo import Scenes
from gencore.editing import as_tensor
from gencore.pictures import to_picture

images = as_tensor(Scenes()[0].image().resize(({size}, {size})))[None]  # or pictures of your own
to_picture(model.generate(images{masks})[0]).save("sample.png")"""
_EXAMPLE = """import torch
from diffusers import {kind}

model = {kind}.from_pretrained(".")  # this folder, or its repository's name on the Hub
images = torch.rand(1, 3, {size}, {size}) * 2 - 1  # pixels in [-1, 1]
latents = model.encode(images).{latents}
images = model.decode(latents).sample"""


def export(args: Export) -> None:
    model = load_model(args, load)
    if args.format == "safetensors":
        write_export(args, model.saved, card=_card(model))
    else:
        (_for_diffusers if args.format == "diffusers" else _for_var)(model, args)


def _for_var(model: Pipeline, args: Export) -> None:
    shape = model.saved.description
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
    if unrecorded := _differences(shape, _UNRECORDED):
        args.refuse_loss(unrecorded)
    write_export(args, model.saved, model.state_dict(), _card(model))
    arguments = ", ".join(f"{k}={v}" for k, v in shape.items() if k not in _FIXED_IN_VAR)
    say(f"VAR's class cannot hold {misfits}." if misfits else f"In VAR: VQVAE({arguments}).")


def _for_diffusers(model: Pipeline, args: Export) -> None:
    shape = model.saved.description
    if misfits := beyond_single_scale(shape):
        raise UserError(
            f"diffusers' VQModel cannot hold a model with {misfits}. Train one that it can with "
            "vqvae-hpu-train --single-scale, or use --format safetensors."
        )
    config, weights = for_diffusers(model.network, shape)
    files = {"config.json": config, "diffusion_pytorch_model.safetensors": weights}
    kind, is_continuous = config["_class_name"], shape.get("continuous")
    latents = "latent_dist.sample()" if is_continuous else "latents"
    example = _EXAMPLE.format(kind=kind, size=model.network.image_size, latents=latents)
    write_export(args, model.saved, DiffusersFolder(files, example), _card(model))
    paella = "" if is_continuous else ", to paella-train as --tokenizer"
    say(f"Give it to mdt-latent-train as --codec{paella}, or to {kind}.from_pretrained.")


def _card(model: Pipeline) -> Card:
    vqvae, size = model.network, model.network.image_size
    if model.saved.description.get("continuous"):
        kind, codes = "A variational autoencoder", f"{vqvae.v_patch_nums[-1]}² latents"
    else:
        kind = "An image tokenizer" + " with FSQ" * bool(model.saved.description.get("levels"))
        sides = ", ".join(f"{side}²" for side in vqvae.v_patch_nums)
        codes = f"{sides} tokens out of {vqvae.quantize.vocab_size:,}"
    masks = ", images" * (vqvae.mask_mode == "residual")
    example = _USE.format(size=size, masks=masks)
    summary = f"{kind}, which codes {size} × {size} pixels as {codes}."
    return Card(summary, example=example, draw=lambda: _scenes(model))


def _scenes(model: Pipeline) -> Image.Image:
    """The demo's scenes, since a card is public and the training images may not be."""
    squares = ImageTransform(model.network.image_size)
    images = next(scan(Scenes(count=6), squares, batch_size=6))["image"]
    masks = torch.zeros_like(images) if model.network.mask_mode == "residual" else None
    rows = torch.cat([images, with_channels(model.generate(images, masks), 3)])
    return grid(rows, columns=6, row_labels=["a synthetic scene", "its reconstruction"])


def _differences(shape: Mapping[str, Any], usual: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} {shape[key]}" for key in usual if shape[key] != usual[key])


@on_every_rank
def prepare(args: Prepare) -> None:
    model = load_model(args, load)
    vqvae, saved = model.network, model.saved
    if saved.description.get("continuous"):
        raise UserError(
            f"{args.model} is continuous, so it gives no tokens. For its latents, export it with "
            "--format diffusers and give that folder to mdt-latent-prepare as --codec."
        )
    weights = digest(tensor.numpy().tobytes() for tensor in vqvae.state_dict().values())
    dtype = torch.int16 if vqvae.quantize.vocab_size <= 2**15 else torch.int32

    with preparing(args) as (args, world):
        dataset = dataset_for(model, args, held_out=False)
        vqvae.to(world.device)

        def encode(batch: dict[str, Any]) -> dict[str, Any]:
            with world.autocast():
                tokens = vqvae.encode(*images_and_masks(batch))
            sets = zip(("tokens", "mask_tokens"), tokens, strict=True)
            columns = {name: torch.cat(maps, 1).cpu().to(dtype) for name, maps in sets if maps}
            return {**columns, "label": batch["label"], "captions": batch["captions"]}

        reading = {"image_size": vqvae.image_size, "layout": dataset.transform.layout}
        reading |= picture_recipe(look_of(dataset.source).rendering, model.channels)
        recipe = {"package": PACKAGE, "weights": weights, "precision": world.precision, **reading}
        options = args.given("batch_size", "workers")
        options["recipe"] = recipe | saved.description
        out = Path(args.out).expanduser()
        cache = write_cache(out, dataset.source, dataset.transform, encode, world, **options)
    say(f"{args.out} holds the tokens of {len(cache):,} images. Read them with gencore.data.Cache.")
