"""`prior-sample`: embeddings for prompts, and a picture of the nearest real images."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gencore import UserError
from gencore.console import say, warn
from gencore.outputs import output_kind, save_array
from gencore.pictures import save_picture
from gencore.processes import World, open_world
from prior.commands.arguments import Sample
from prior.pipeline import TrainedPrior, build, read_prior
from prior.scores.gallery import gallery_for

_MAX_ROWS_SHOWN = 64


def sample(args: Sample) -> None:
    array_path, picture_path = _output_paths(args.out)
    saved = read_prior(args.model, args.ema_width)
    is_demo = saved.config.get("data", "") is None
    if picture_path.name == Path(args.out).name and not (args.data or is_demo):
        raise UserError("A picture shows the nearest real images, so it needs --data.")
    with open_world(args.machine()) as world:
        names = {"text_encoder": args.text_encoder, "image_encoder": args.image_encoder}
        prior = build(saved, args.model, world.device, **names)
        text, labels = _conditions(prior, args)
        negative = None
        if args.negative_prompt is not None:
            negative = prior.scaled_text([args.negative_prompt]).expand(len(text) * args.num, -1)
        embeddings = prior.generate(
            text,
            num=args.num,
            seed=args.seed,
            steps=args.steps,
            guidance=args.guidance,
            sampler=args.sampler,
            negative_text=negative,
        ).cpu()
        save_array(embeddings, array_path)
        say(f"Wrote {array_path}: {len(embeddings)} × {prior.image_dim}.")
        if args.data or is_demo:
            labels = [label for label in labels for _ in range(args.num)]
            _show_nearest(prior, embeddings, labels, args, world, picture_path)


def _output_paths(name: str) -> tuple[Path, Path]:
    out, kind = Path(name).expanduser(), output_kind(name, arrays=True)
    if kind == "folder":
        return out / "embeddings.npy", out / "nearest.png"
    return (out, out.with_suffix(".png")) if kind == "array" else (out.with_suffix(".npy"), out)


def _conditions(prior: TrainedPrior, args: Sample) -> tuple[Tensor, list[str]]:
    if args.text_embeddings is None:
        if not args.prompt:
            return torch.zeros(1, prior.text_dim), ["(no prompt)"]
        return prior.encode(args.prompt), list(args.prompt)
    if args.prompt:
        raise UserError("Give either --prompt or --text-embeddings, not both.")
    try:
        text = torch.from_numpy(np.atleast_2d(np.load(args.text_embeddings)).astype(np.float32))
    except (ValueError, TypeError, EOFError):
        raise UserError(f"{args.text_embeddings} must be a .npy file of numbers.") from None
    return text, [f"row {row}" for row in range(len(text))]


def _show_nearest(
    prior: TrainedPrior,
    embeddings: Tensor,
    labels: list[str],
    args: Sample,
    world: World,
    path: Path,
) -> None:
    gallery, _ = gallery_for(prior, args.data, args.source, world, args.search, args.workers)
    nearest = gallery.nearest(embeddings[:_MAX_ROWS_SHOWN], args.neighbours)
    for label, index in zip(labels, nearest[:, 0].tolist(), strict=False):
        say(f"{label!r} is nearest to {gallery.keys[index]}: {gallery.captions[index]!r}")
    if picture := gallery.picture(nearest, labels[:_MAX_ROWS_SHOWN]):
        save_picture(picture, path)
        say(f"Wrote {path}: the nearest of {len(gallery.keys):,} images.")
    else:
        warn(f"{args.data} holds no pictures. Give the images themselves as --data to see them.")
