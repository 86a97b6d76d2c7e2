"""`mdt-latent-sample`: a grid, a folder of images, or latents."""

import re
from pathlib import Path

import torch

from gencore import UserError
from gencore.console import say
from gencore.outputs import output_kind, save_array, save_grid, save_image
from gencore.overwriting import claim_samples, claim_typed
from gencore.processes import open_world
from mdt_latent.commands.arguments import Sample
from mdt_latent.pipeline import ImageGenerator, load

_MAX_IMAGES = 10_000_000


def sample(args: Sample) -> None:
    out, count = Path(args.out).expanduser(), args.num * (len(args.classes) or 1)
    if count > _MAX_IMAGES:
        raise UserError(f"At most {_MAX_IMAGES:,} images can be made at once. Lower --num.")
    kind = output_kind(args.out, count, arrays=True)
    with open_world(args.machine()) as world:
        model = load(args.model, world.device, **args.choices())
        classes = [model.space.label(name, model.num_classes) for name in args.classes]
        labels = [label for label in classes for _ in range(args.num)]
        codec = None if kind == "array" else model.codec()
        generator = ImageGenerator(model.space, codec, args.options(model.options), world)
        seeds = range(args.seed, args.seed + count)
        if kind == "folder":  # a name ends with its sample's class, which may be yet to be drawn
            names = (path.name for path in out.glob("*.png") if _seed_of(path) in seeds)
            claim_samples(out, names, args.overwrite)
        else:
            claim_typed(out, "array" if kind == "array" else "picture", args.overwrite, ())
        batches = generator.batches(model, seeds, labels, args.guidance)

        if kind == "array":
            save_array(torch.cat([batch.latents for batch in batches]), out)
        elif kind == "grid":
            rows = [model.space.class_name(label) for label in classes]
            save_grid(torch.cat([batch.images for batch in batches]), out, rows)
        else:
            for batch in batches:
                for row, seed in enumerate(batch.seeds):
                    label = "" if batch.labels is None else f"-class{int(batch.labels[row])}"
                    save_image(batch.images[row], out / f"{seed:06d}{label}.png")
    say(f"Wrote {count} samples to {out}.")


def _seed_of(path: Path) -> int:
    found = re.fullmatch(r"(\d{6,})(-class\d+)?", path.stem)
    return int(found[1]) if found else -1
