"""`prior-sample`: embeddings for prompts, and a picture of the nearest real images."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gencore import UserError
from gencore.console import say, warn
from gencore.embedding_files import write_record
from gencore.outputs import output_kind, save_array
from gencore.overwriting import claim_chosen, claim_samples, claim_typed
from gencore.pictures import save_picture
from gencore.processes import World, open_world
from prior.commands.arguments import Sample
from prior.pipeline import TrainedPrior, build, read_prior
from prior.scores.gallery import gallery_for

_MAX_ROWS_SHOWN = 64


def sample(args: Sample) -> None:
    saved = read_prior(args.model, args.ema_width)
    has_images = bool(args.data) or saved.config.get("data", "") is None  # the demo draws its own
    array_path, picture_path = _claim_outputs(args, has_images)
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
        labels = [label for label in labels for _ in range(args.num)]
        write_record(array_path, {**asdict(prior.space), "rows": labels})
        say(f"Wrote {array_path}: {len(embeddings)} × {prior.image_dim}.")
        if has_images:
            _show_nearest(prior, embeddings, labels, args, world, picture_path)


def _claim_outputs(args: Sample, has_images: bool) -> tuple[Path, Path]:
    """Where the embeddings go, and the picture of their nearest images."""
    out, kind = Path(args.out).expanduser(), output_kind(args.out, arrays=True)
    inputs = [args.data, args.text_embeddings]
    if kind == "folder":
        names = ["embeddings.npy", "embeddings.json", "nearest.png"]
        claim_samples(out, names[: 2 + has_images], args.overwrite, inputs)
        return out / names[0], out / names[2]
    claim_chosen([out.with_suffix(".json")], args.overwrite)
    if kind == "array":
        claim_typed(out, "array", args.overwrite, inputs)
        claim_chosen([out.with_suffix(".png")] * has_images, args.overwrite)
        return out, out.with_suffix(".png")
    if not has_images:
        raise UserError("A picture shows the nearest real images, so it needs --data.")
    claim_typed(out, "picture", args.overwrite, inputs)
    claim_typed(out.with_suffix(".npy"), "array", args.overwrite, inputs)
    claim_chosen([out.with_suffix(".npy")], args.overwrite)
    return out.with_suffix(".npy"), out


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
