"""`vqvae-hpu-prepare`: a dataset's tokens, for whoever trains a model on them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gencore import UserError
from gencore.console import say
from gencore.data import options_to_continue, write_cache
from gencore.data.formats import digest
from gencore.processes import on_every_rank, open_world
from vqvae_hpu.commands.arguments import Prepare
from vqvae_hpu.commands.inputs import dataset_for, open_model
from vqvae_hpu.data.transforms import images_and_masks
from vqvae_hpu.pipeline import PACKAGE


@on_every_rank
def prepare(args: Prepare) -> None:
    if args.data:
        args = replace(args, source=options_to_continue(args.out, args.source))
    vqvae, saved = open_model(args)
    if saved.description.get("continuous"):
        raise UserError(
            f"{args.model} is continuous, so it gives no tokens. For its latents, export it with "
            "--format diffusers and give that folder to mdt-latent-prepare as --codec."
        )
    weights = digest(tensor.numpy().tobytes() for tensor in vqvae.state_dict().values())
    dtype = torch.int16 if vqvae.quantize.vocab_size <= 2**15 else torch.int32

    with open_world(args) as world:
        dataset = dataset_for(vqvae, saved, args, held_out=False)
        vqvae.to(world.device)

        def encode(batch: dict[str, Any]) -> dict[str, Any]:
            with world.autocast():
                sets = zip(
                    ("tokens", "mask_tokens"), vqvae.encode(*images_and_masks(batch)), strict=True
                )
            columns = {name: torch.cat(maps, 1).cpu().to(dtype) for name, maps in sets if maps}
            return {**columns, "label": batch["label"], "captions": batch["captions"]}

        reading = {"image_size": vqvae.image_size, "layout": dataset.transform.layout}
        recipe = {"package": PACKAGE, "weights": weights, "precision": world.precision, **reading}
        cache = write_cache(
            Path(args.out).expanduser(),
            dataset.source,
            dataset.transform,
            encode,
            world,
            recipe={**recipe, **saved.description},
            batch_size=args.batch_size,
            workers=args.workers,
        )
    say(f"{args.out} holds the tokens of {len(cache):,} images. Read them with gencore.data.Cache.")
