"""`mdt-latent-sample`: a grid, a folder of images, or latents."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gencore import UserError
from gencore.commands import Output, opened
from gencore.console import warn
from gencore.editing import as_tensor, open_picture
from gencore.embedding_files import read_record, read_rows
from mdt_latent.data.conditions import CAPTION, EMBEDDING, Condition, encoder_name
from mdt_latent.flags import Sample
from mdt_latent.pipeline import Pipeline, load

# Each field of `Sample` that names conditions, with its flag and the kind of model that takes it.
_FLAGS = {
    "prompt": ("--prompt", CAPTION),
    "negative_prompt": ("--negative-prompt", CAPTION),
    "image_prompt": ("--image-prompt", EMBEDDING),
    "embeddings": ("--embeddings", EMBEDDING),
    "classes": ("--class", "class"),
}


def sample(args: Sample) -> None:
    each = args.num or (1 if args.embeddings or args.init_image else 16)
    Output(args, each, arrays=True)  # a bad name shows before the model is loaded
    with opened(args, load) as (model, world):
        model.options, model.world = args.options(model.options), world
        conditions, names = _asked_for(model, args)
        count = each * (len(names) or 1)
        output = Output(args, count, [args.embeddings, *args.image_prompt], arrays=True)
        if args.negative_prompt is not None and (args.guidance or model.options.scales()[-1]) == 1:
            warn("--negative-prompt has no effect without guidance. Give --guidance above 1.")
        seeds, labels = range(args.seed, args.seed + count), model.labels(conditions, each)
        options = args.given("guidance", "negative_prompt")
        if decode := output.kind != "array":
            model.codec()  # a missing one shows before any image is drawn
        batches = (
            model.generate(seed=some, labels=theirs, edit=output.edit, decode=decode, **options)
            for some, theirs in model.batches(seeds, labels)
        )
        output.write(batches, _stems(model, seeds, labels), world, labels=names)


def _stems(model: Pipeline, seeds: range, labels: Tensor | None) -> Iterator[str]:
    """A file's name is its seed, and any class."""
    for some, classes in model.batches(seeds, labels):
        if classes is None or not model.network.num_classes:
            yield from (f"{seed:0{max(6, len(str(seeds[-1])))}d}" for seed in some)  # so they sort
        else:
            yield from map("{:06d}-class{}".format, some, classes.tolist())


def _asked_for(model: Pipeline, args: Sample) -> tuple[Any, list[str]]:
    """The conditions as `Pipeline.labels` takes them, and a name for each."""
    own = model.condition.kind
    for field, (flag, kind) in _FLAGS.items():
        is_given = getattr(args, field) not in (None, ())
        if is_given and kind != own and (kind, own) != ("class", "none"):
            takes = " or ".join(flag for flag, kind in _FLAGS.values() if kind == own)
            raise UserError(
                f"{flag} needs a model trained with --condition {kind}, and {args.model} has the "
                f"condition {own}. " + (f"It takes {takes}." if takes else "Leave the flag out.")
            )
    if args.negative_prompt is not None and not args.prompt:
        raise UserError("--negative-prompt needs --prompt, which says what to draw.")
    if args.image_prompt and args.embeddings:
        raise UserError("Give either --image-prompt or --embeddings, not both.")
    if args.embeddings is not None:
        return _read_embeddings(Path(args.embeddings).expanduser(), model.condition)
    if args.image_prompt:
        pictures = (as_tensor(open_picture(name))[None] for name in args.image_prompt)
        return torch.cat([model.vectors(one) for one in pictures]), list(args.image_prompt)
    if args.prompt:
        return args.prompt, list(args.prompt)
    classes = [model.space.label(name, model.network.num_classes) for name in args.classes]
    return classes, [model.space.class_name(label) for label in classes]


def _read_embeddings(path: Path, condition: Condition) -> tuple[Tensor, list[str]]:
    rows, record = torch.from_numpy(read_rows(path)), read_record(path) or {}
    theirs = record.get("image_encoder")
    if theirs and encoder_name(theirs) != condition.encoder:
        raise UserError(
            f"{path} holds embeddings of {theirs}, but the model draws those of "
            f"{condition.encoder}. Train the prior and this model with the same --image-encoder."
        )
    if rows.shape[1:] != (condition.width,) or not len(rows) or not rows.isfinite().all():
        raise UserError(
            f"{path} has shape {tuple(rows.shape)}, but the model needs one row or more of "
            f"{condition.width} finite numbers, as {condition.encoder} gives them."
        )
    if not theirs:
        warn(
            f"no {path.with_suffix('.json')} names the encoder of these embeddings. Their width "
            f"fits, so they are taken for those of {condition.encoder}."
        )
    elif record.get("image_size") not in (None, condition.image_size):
        warn(
            f"the prior's encoder read images of {record['image_size']} px, and this model's of "
            f"{condition.image_size} px, so their embeddings differ somewhat."
        )
    names = record.get("rows", [])
    return rows, names if len(names) == len(rows) else [f"row {n}" for n in range(len(rows))]
