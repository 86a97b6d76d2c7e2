"""`vqvae-hpu-prepare`: a dataset's tokens, for whoever trains a model on them."""

from pathlib import Path
from typing import Any

import torch

from gencore import UserError
from gencore.commands import load_model, preparing
from gencore.console import say
from gencore.data import write_cache
from gencore.data.formats import digest
from gencore.processes import on_every_rank
from vqvae_hpu.data.transforms import images_and_masks
from vqvae_hpu.flags import Prepare
from vqvae_hpu.inputs import dataset_for
from vqvae_hpu.pipeline import PACKAGE, load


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
        recipe = {"package": PACKAGE, "weights": weights, "precision": world.precision, **reading}
        options = args.given("batch_size", "workers")
        options["recipe"] = recipe | saved.description
        out = Path(args.out).expanduser()
        cache = write_cache(out, dataset.source, dataset.transform, encode, world, **options)
    say(f"{args.out} holds the tokens of {len(cache):,} images. Read them with gencore.data.Cache.")
