"""`mdt-latent-sample`: a grid, a folder of images, or latents."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from gencore import UserError
from gencore.console import say
from gencore.files import replacing
from gencore.pictures import grid, save_picture, to_picture
from gencore.processes import open_world
from gencore.settings import MachineConfig
from mdt_latent.commands import Sample
from mdt_latent.generating import Generator
from mdt_latent.trained import load

_MAX_IN_GRID, _MAX_IMAGES = 1024, 10_000_000


def sample(args: Sample) -> None:
    out, count = Path(args.out).expanduser(), args.num * (len(args.classes) or 1)
    kind = _kind_of_output(out, count)
    if not math.isfinite(args.cfg_scale or 0):
        raise UserError("--cfg-scale must be a finite number.")
    with open_world(MachineConfig(device=args.device, precision=args.precision)) as world:
        model = load(args.model, world.device, **args.choices())
        classes = [model.space.label(name, model.num_classes) for name in args.classes]
        labels = [label for label in classes for _ in range(args.num)]
        named = {key: getattr(args, key) for key in ("num_steps", "churn", "batch_size")}
        options = replace(model.options, **{k: v for k, v in named.items() if v is not None})
        codec = None if kind == "latents" else model.codec()
        generator = Generator(model.space, codec, options, world)
        seeds = range(args.seed, args.seed + count)
        batches = generator.batches(model, seeds, labels, args.cfg_scale)

        if kind == "latents":
            latents = torch.cat([batch.latents for batch in batches])
            with replacing(out) as aside, aside.open("wb") as file:
                np.save(file, latents.numpy())
        elif kind == "grid":
            names = [model.space.class_name(label) for label in classes] if classes[1:] else []
            images = torch.cat([batch.images for batch in batches])
            save_picture(grid(images, columns=args.num if names else None, row_labels=names), out)
        else:
            for batch in batches:
                for row, seed in enumerate(batch.seeds):
                    label = "" if batch.labels is None else f"-class{int(batch.labels[row])}"
                    save_picture(to_picture(batch.images[row]), out / f"{seed:06d}{label}.png")
    say(f"Wrote {count} samples to {out}.")


def _kind_of_output(out: Path, count: int) -> str:
    suffix = out.suffix.lower()
    if count > _MAX_IMAGES:
        raise UserError(f"At most {_MAX_IMAGES:,} images can be made at once. Lower --num.")
    if out.is_dir() or not suffix:
        return "folder"
    if suffix == ".npy":
        return "latents"
    if suffix not in (".png", ".jpg", ".jpeg", ".webp"):
        raise UserError(f"--out {out} must end in .png, .jpg, .webp or .npy, or be a folder.")
    if count > _MAX_IN_GRID:
        raise UserError(f"A grid holds at most {_MAX_IN_GRID} images. Give a folder as --out.")
    return "grid"
