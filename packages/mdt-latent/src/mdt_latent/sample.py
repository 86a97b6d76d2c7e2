"""`mdt-latent-sample`: a grid, a folder of images, or latents."""

import os
from collections.abc import Iterator, Sequence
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
    Output(args, arrays=True)  # a bad name shows before the model is loaded
    with opened(args, load) as (model, world):
        model.options, model.world = args.options(model.options), world
        conditions, names = _asked_for(model, args)
        usual = 1 if args.embeddings or args.init_image else 16
        each, seeds = args.choose_seeds(len(names) or 1, usual)
        output = Output(args, len(seeds), [args.embeddings, *args.image_prompt], arrays=True)
        guidance = model.options.scales()[-1] if args.guidance is None else args.guidance
        if args.negative_prompt is not None and guidance == 1:
            warn("--negative-prompt has no effect without guidance. Give --guidance above 1.")
        labels = model.labels(conditions, each)
        if labels is not None and len(labels) != len(seeds) and not args.frames:
            raise UserError(f"--seeds must list as many seeds for each of {len(names)} conditions.")
        options = args.given("guidance", "internal_guidance", "negative_prompt", "frames")
        options |= {"init_image": output.edit, "decode": output.kind != "array"}
        parts = [(seeds, labels)] if args.frames else model.batches(seeds, labels)
        batches = (model.generate(seed=some, labels=theirs, **options) for some, theirs in parts)
        settings = {key: getattr(model.options, key) for key in ("sampler", "churn")}
        settings |= {"steps": model.options.num_steps, "guidance": guidance}
        internal = 1 if args.guidance == 1 else model.options.internal_guidance
        settings |= {"internal_guidance": internal} | args.given("internal_guidance")
        rows = _rows(model, seeds, labels, [name for name in names for _ in range(each)])
        output.write(batches, rows, world, settings=settings, labels=names)


def _rows(
    model: Pipeline, seeds: Sequence[int], labels: Tensor | None, names: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """A file's name is its seed, and any class."""
    if labels is None and model.network.num_classes:
        labels = torch.cat([drawn for _, drawn in model.batches(seeds, None) if drawn is not None])
    digits = max(6, len(str(seeds[-1])))  # so that the names sort
    for place in range(max(len(seeds), len(names))):
        seed = seeds[place % len(seeds)]
        row = {"file_name": f"{seed:0{digits}d}.png", "seed": seed}
        if labels is not None and model.network.num_classes:
            label = int(labels[place % len(labels)])
            row |= {
                "file_name": f"{seed:06d}-class{label}.png",
                "label": model.space.class_name(label),
            }
        elif names:  # of an image prompt, the name may be a path
            name = names[place % len(names)]
            row["prompt"] = name if model.condition.kind == CAPTION else os.path.basename(name)
        yield row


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
        return _read_embeddings(Path(args.embeddings).expanduser(), args, model.condition)
    if args.image_prompt:
        pictures = (as_tensor(open_picture(name))[None] for name in args.image_prompt)
        return torch.cat([model.vectors(one) for one in pictures]), list(args.image_prompt)
    if args.prompt:
        return args.prompt, list(args.prompt)
    classes = [model.space.label(name, model.network.num_classes) for name in args.classes]
    return classes, [model.space.class_name(label) for label in classes]


def _read_embeddings(path: Path, args: Sample, condition: Condition) -> tuple[Tensor, list[str]]:
    rows, record = torch.from_numpy(read_rows(path)), read_record(path) or {}
    theirs = record.get("image_encoder") or args.embeddings_from
    if not theirs:
        raise UserError(
            f"No {path.with_suffix('.json')} names the encoder of these embeddings. If they are "
            f"those of the model's, add --embeddings-from {condition.encoder}."
        )
    ours = str(condition.encoder)
    is_cut = ".../" in theirs + ours  # an export knows only the name of an encoder's folder
    if (Path(theirs).name != Path(ours).name) if is_cut else encoder_name(theirs) != ours:
        raise UserError(
            f"{path} holds embeddings of {theirs}, but the model draws those of "
            f"{condition.encoder}. Train the prior and this model with the same --image-encoder."
        )
    if rows.shape[1:] != (condition.width,) or not len(rows) or not rows.isfinite().all():
        raise UserError(
            f"{path} has shape {tuple(rows.shape)}, but the model needs one row or more of "
            f"{condition.width} finite numbers, as {condition.encoder} gives them."
        )
    if record.get("image_size") not in (None, condition.image_size):
        warn(
            f"the prior's encoder read images of {record['image_size']} px, and this model's of "
            f"{condition.image_size} px, so their embeddings differ somewhat."
        )
    names = record.get("rows", [])
    return rows, names if len(names) == len(rows) else [f"row {n}" for n in range(len(rows))]
