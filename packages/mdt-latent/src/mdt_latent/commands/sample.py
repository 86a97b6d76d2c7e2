"""`mdt-latent-sample`: a grid, a folder of images, or latents."""

import re
from pathlib import Path

import torch

from gencore import UserError
from gencore.console import say, warn
from gencore.editing import Edit
from gencore.outputs import output_kind, save_array, save_grid, save_image
from gencore.overwriting import claim_samples, claim_typed
from gencore.processes import open_world
from mdt_latent.commands.arguments import Sample
from mdt_latent.commands.conditions import asked_for
from mdt_latent.pipeline import load
from mdt_latent.scores.generator import ImageGenerator

_MAX_IMAGES = 10_000_000


def sample(args: Sample) -> None:
    out = Path(args.out).expanduser()
    each = args.num or (1 if args.embeddings or args.init_image else 16)
    output_kind(args.out, each, arrays=True)  # before the model is loaded
    with open_world(args.machine()) as world:
        model = load(args.model, world.device, **args.choices())
        conditions, names = asked_for(model, args)
        count = each * (len(names) or 1)
        if count > _MAX_IMAGES:
            raise UserError(f"At most {_MAX_IMAGES:,} images can be made at once. Lower --num.")
        kind = output_kind(args.out, count, arrays=True)
        edit = Edit.open(args, shown=count if kind == "grid" else 1)
        codec = None if kind == "array" and not edit else model.codec()
        options = args.options(model.options)
        negative = None if args.negative_prompt is None else model.vectors([args.negative_prompt])
        if negative is not None and (args.guidance or options.scales()[-1]) == 1:
            warn("--negative-prompt has no effect without guidance. Give --guidance above 1.")
        generator = ImageGenerator(model.space, codec, options, world, negative, edit)
        seeds = range(args.seed, args.seed + count)
        inputs = [args.init_image, args.mask, args.embeddings, *args.image_prompt]
        if kind == "folder":  # a name ends with its sample's class, which may be yet to be drawn
            present = (path.name for path in out.glob("*.png") if _seed_of(path) in seeds)
            claim_samples(out, present, args.overwrite, inputs)
        else:
            claim_typed(out, "array" if kind == "array" else "picture", args.overwrite, inputs)
        batches = generator.batches(model, seeds, model.labels(conditions, each), args.guidance)
        finish = edit.finish if edit else lambda image: image

        if kind == "array":
            save_array(torch.cat([batch.latents for batch in batches]), out)
        elif kind == "grid":
            images = torch.stack([finish(image) for batch in batches for image in batch.images])
            save_grid(images, out, names, framed=edit is None)
        else:
            digits = 6 if model.num_classes else max(6, len(str(seeds[-1])))  # so that they sort
            for batch in batches:
                for row, seed in enumerate(batch.seeds):
                    label = "" if batch.labels is None else f"-class{int(batch.labels[row])}"
                    save_image(finish(batch.images[row]), out / f"{seed:0{digits}d}{label}.png")
    say(f"Wrote {count} samples to {out}.")


def _seed_of(path: Path) -> int:
    found = re.fullmatch(r"(\d{6,})(-class\d+)?", path.stem)
    return int(found[1]) if found else -1
