"""What `-sample`, `-export` and `-prepare` add to gencore's shared commands."""

import json
import os
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gencore import UserError
from gencore.commands import (
    Card,
    OnnxSampler,
    Output,
    checked_samples,
    load_model,
    opened,
    preparing,
    training_and_held_out,
    write_export,
)
from gencore.console import say, warn
from gencore.data import IndexedSource, Rendering, Source, Subset, write_parts
from gencore.editing import as_tensor, open_picture
from gencore.embedding_files import read_record, read_rows
from gencore.processes import on_every_rank
from gencore.secrets import shareable
from mdt_latent.config import Config
from mdt_latent.data.codecs import PIXELS, Autoencoder, Codec
from mdt_latent.data.conditions import CAPTION, EMBEDDING, IMAGE, Condition, encoder_name
from mdt_latent.data.encode_once import encoding, recipe_of_pictures
from mdt_latent.data.latent_shards import MANIFEST, layout
from mdt_latent.data.latent_space import STATISTICS
from mdt_latent.data.open import check_new_data, open_data
from mdt_latent.evaluate import read_pairs, read_prompts, training_images
from mdt_latent.flags import Export, Prepare, Sample
from mdt_latent.method.conv_dit import ConvDiT
from mdt_latent.original.checkpoints import as_checkpoint, latest_in
from mdt_latent.pipeline import Pipeline, load

# Each field of `Sample` that names conditions, with its flag and the kind of model that takes it.
_FLAGS = {
    "prompt": ("--prompt", CAPTION),
    "negative_prompt": ("--negative-prompt", CAPTION),
    "image_prompt": ("--image-prompt", EMBEDDING),
    "condition_image": ("--condition-image", IMAGE),
    "embeddings": ("--embeddings", EMBEDDING),
    "classes": ("--class", "class"),
}
_SECONDS_OF_DECODING = 30
_PROMPT = "a pier at dusk"
_FLOW_LINKS = {
    "Paper": "https://arxiv.org/abs/2212.09748",
    "Flow matching": "https://arxiv.org/abs/2210.02747",
}
_VECTORS = {
    CAPTION: """import numpy as np
from gencore.encoders import load_text_encoder

np.save("vectors.npy", load_text_encoder({name}).pooled(["{prompt}"] * 4))""",
    EMBEDDING: """import numpy as np
from gencore.editing import as_tensor, open_picture
from gencore.encoders import load_image_encoder

images = as_tensor(open_picture("photo.jpg")).expand(4, -1, -1, -1)
np.save("vectors.npy", load_image_encoder({name}, size={size})(images))""",
}


def sample(args: Sample) -> None:
    Output(args, arrays=True)  # a bad name shows before the model is loaded
    with opened(args, load) as (model, world):
        model.run_with(args.options(model.options), world, args.precision)
        conditions, names = _asked_for(model, args)
        usual = 1 if args.embeddings or args.init_image or args.condition_image else 16
        if args.num is None and not str(args.out).endswith(".npy"):
            usual = model.affordable(usual, _SECONDS_OF_DECODING / max(len(names), 1))
        each, seeds = args.choose_seeds(len(names) or 1, usual)
        inputs = [args.embeddings, *args.image_prompt, *args.condition_image]
        output = Output(args, len(seeds), inputs, arrays=True)
        guidance = model.options.scales()[-1] if args.guidance is None else args.guidance
        if args.negative_prompt is not None and guidance == 1:
            warn("--negative-prompt has no effect without guidance. Give --guidance above 1.")
        labels = model.labels(conditions, each)
        options = args.given("guidance", "internal_guidance", "negative_prompt", "frames")
        options |= {"init_image": output.edit, "decode": output.kind != "array"}
        parts = [(seeds, labels)] if args.frames else model.batches(seeds, labels)
        batches = (model.generate(seed=some, labels=theirs, **options) for some, theirs in parts)
        settings = {key: getattr(model.options, key) for key in ("sampler", "churn")}
        settings |= {"steps": model.options.num_steps, "guidance": guidance}
        internal = model.options.internal_scale(args.guidance)
        settings |= {"internal_guidance": internal} | args.given("internal_guidance")
        rows = _rows(model, seeds, labels, [name for name in names for _ in range(each)])
        is_framed = not model.condition.pair
        output.write(batches, rows, world, settings=settings, labels=names, framed=is_framed)


def _rows(
    model: Pipeline, seeds: Sequence[int], labels: Tensor | None, names: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """A file's name is its seed and any class, or that of its condition's file."""
    if labels is None and model.network.num_classes:
        labels = torch.cat([drawn for _, drawn in model.batches(seeds, None) if drawn is not None])
    digits = max(6, len(str(seeds[-1])))  # so that the names sort
    stems = [os.path.splitext(name)[0].replace("/", "-") for name in names]
    uses = Counter(stem.casefold() for stem in stems)
    for place in range(max(len(seeds), len(names))):
        seed, own = seeds[place % len(seeds)], place % max(len(names), 1)
        stem, about = f"{seed:0{digits}d}", {}
        if labels is not None and model.network.num_classes:
            label = int(labels[place % len(labels)])
            stem, about = f"{seed:06d}-class{label}", {"label": model.space.class_name(label)}
        elif model.condition.pair:
            stem = stems[own] + f"-{seed:06d}" * (uses[stems[own].casefold()] > 1)
            about = {"condition": names[own]}
        elif names:  # of an image prompt, the name may be a path
            is_text = model.condition.kind == CAPTION
            about = {"prompt": names[own] if is_text else os.path.basename(names[own])}
        yield {"file_name": f"{stem}.png", "seed": seed, **about}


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
    if args.condition_image:
        return model.pictures(args.condition_image)
    if args.embeddings is not None:
        return _read_embeddings(Path(args.embeddings).expanduser(), args, model.condition)
    if args.image_prompt:
        pictures = (open_picture(name, model.rendering) for name in args.image_prompt)
        vectors = [model.vectors(as_tensor(picture)[None]) for picture in pictures]
        return torch.cat(vectors), list(args.image_prompt)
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


def export(args: Export) -> None:
    model = load_model(args, load)
    content: Any = None
    if args.format != "safetensors":
        content = _as_onnx(model) if args.format == "onnx" else _for_the_original(model, args)
    card = replace(_card(model), draw=partial(_card_picture, model, args))
    write_export(replace(args, model=str(latest_in(args.model))), model.saved, content, card)


def _for_the_original(model: Pipeline, args: Export) -> dict[str, Any]:
    if isinstance(model.network, ConvDiT):
        raise UserError(
            f"{args.model} is a ConvDiT, whose layers the code of TREAD and MaskDiT does not have. "
            "Use --format safetensors."
        )
    if model.condition.encoder or model.condition.pair:
        raise UserError(
            f"{args.model} has the condition {model.condition.kind}, and the code of TREAD and "
            "MaskDiT knows only classes. Use --format safetensors."
        )
    if model.latent_shape[1] != model.latent_shape[2] or model.latent_shape[1] % model.patch_size:
        raise UserError(
            f"The latents of {args.model} are no square of whole patches, which the code of TREAD "
            "and MaskDiT needs. Use --format safetensors."
        )
    maskdit = args.format == "maskdit" or bool(model.network.decoder_blocks)
    say(f"The file has the format of {'MaskDiT' if maskdit else 'TREAD'}.")
    return as_checkpoint(model.saved, model.state_dict(), maskdit=maskdit)


def _as_onnx(model: Pipeline) -> OnnxSampler:
    if model.condition.pair:
        raise UserError("A model of pairs has no ONNX graph. Use --format safetensors.")
    network, codec, guided = model.network, model.codec(), model.guided(None, None)
    conditions, example = {}, ""
    if network.num_classes:
        conditions = {"labels": torch.zeros(2, dtype=torch.int64)}
        example = 'inputs["labels"] = np.zeros(4, np.int64)  # places in `classes`, below'
    elif model.condition.encoder:
        conditions = {"vectors": torch.ones(2, model.condition.width)}
        example = 'inputs["vectors"] = np.load("vectors.npy")'

    def estimate(x: Tensor, level: Tensor, given: Tensor | None = None) -> Tensor:
        if given is not None and model.condition.encoder:
            given = model.conditioner().of_embeddings(given)
        return guided(x, level, given)

    def finish(latents: Tensor) -> Tensor:
        z = model.space.to_codec(latents)
        images = Codec().decode(codec.pictures(z) if isinstance(codec, Autoencoder) else z)
        return model.space.as_pictures(images)

    def solve(denoise: Any, noise: Any) -> Tensor:
        return model.run_sampler(lambda x, sigma: denoise(x, [sigma]), noise, model.options)

    modules = [network, *([codec.network] if isinstance(codec, Autoencoder) else [])]
    return OnnxSampler(model.latent_shape, solve, estimate, finish, modules, conditions, example)


def _card_picture(model: Pipeline, args: Export) -> Image.Image | None:
    if not (model.condition.pair and model.condition.pair.shows_in_samples):
        return checked_samples(args, load, training_images, _draw)
    if not args.allow_copies:
        checked_samples(args, load, training_images, _draw)  # refuses a model that copies
    say("The card has no picture: its samples would show your own pictures.")
    return None


def _draw(model: Pipeline, count: int, source: Source | None) -> Tensor:
    count = max(model.affordable(count, _SECONDS_OF_DECODING), min(count, 20))  # of which 5% is one
    if model.condition.pair:  # The right answer to a training condition is a training picture.
        unseen = None if source is None else training_and_held_out(training_images(model))[1]
        if unseen is None:
            way_out = " To export the model unchecked, add --allow-copies." * (source is not None)
            raise UserError(f"There are no held-out conditions to draw for.{way_out}")
        pairs = read_pairs(unseen.source, unseen.among, model, count)
        return model.generate(labels=pairs.cycled(range(count)).vectors)
    if source is None or not model.condition.encoder:
        return model.generate(num=count)
    prompts = read_prompts(source, model.conditioner(), count).cycled(range(count))
    return model.generate(labels=prompts.vectors)


def _card(model: Pipeline) -> Card:
    network, condition, is_flow = model.network, model.condition, isinstance(model.network, ConvDiT)
    kind = "A diffusion transformer with convolutions, trained by flow matching"
    if not is_flow:
        kind = "A diffusion transformer" + " with MaskDiT's decoder" * bool(network.decoder_blocks)
        kind += ", trained as in EDM" + " with TREAD's routes" * bool(network.routes)
    side, codec = "{2} × {1}".format(*model.latent_shape), shareable(model.space.codec)
    space = f"{side} pixels" if codec == PIXELS else f"{side} latents of {codec or 'a codec'}"
    takes = {
        "class": f"one of {len(model.space.classes) or network.num_classes} classes",
        CAPTION: "a prompt",
        EMBEDDING: "an image's embedding",
        IMAGE: "another picture",
    }
    first = {"class": "[0], ", CAPTION: f'["{_PROMPT}"], ', IMAGE: 'condition_image="input.png", '}
    name, size = json.dumps(shareable(condition.encoder)), condition.image_size
    return Card(
        f"{kind}. It draws {space} for {takes.get(condition.kind, 'no condition')}.",
        _FLOW_LINKS if is_flow else None,
        f'model.generate({first.get(condition.kind, "")}num=4, pil=True)[0].save("sample.png")',
        vectors=_VECTORS.get(condition.kind, "").format(name=name, size=size, prompt=_PROMPT),
    )


@on_every_rank
def prepare(args: Prepare) -> None:
    with preparing(args, MANIFEST) as (args, world):
        encoders = ("codec", "condition", "text_encoder", "image_encoder", "image_encoder_size")
        settings = args.given("preset", "data", "image_size", "channels", *encoders)
        config = Config.from_layers(settings | {"num_classes": args.num_classes})
        config = replace(config, source=Rendering.of(vars(config.source)).applied_to(args.source))
        if config.source.is_paired:
            raise UserError(
                "Shards hold no pairs. Train on the pictures: the run caches them itself."
            )
        data = open_data(config, world)
        check_new_data(config, data)
        recipe: dict[str, Any] = {
            "package": Config.PACKAGE,
            "codec": data.space.codec,
            "fingerprint": data.codec and data.codec.fingerprint,
            "scale": data.codec.space().latent_scale if data.codec else data.space.latent_scale,
            "shift": data.space.latent_shift,
            "channels": data.in_channels,
            "side": data.input_size,
            "num_classes": data.transform.num_classes,
            "from_images": data.images == config.data,
        }
        recipe |= recipe_of_pictures(data)
        recipe |= {key: list(values) for key in STATISTICS if (values := getattr(data.space, key))}
        if data.condition.encoder:
            recipe["condition"] = data.condition.record()
        transform, encode = encoding(data)
        # Large sets of shards are read in order, and folders are sorted by class. So mix them.
        if isinstance(source := data.source, IndexedSource):
            source = Subset(source, np.random.RandomState(0).permutation(len(source)))
        options: Any = {"recipe": recipe, "batch_size": args.batch_size, "workers": args.workers}
        out = Path(args.out).expanduser()
        write_parts(out, source, transform, layout(encode), world, **options)
    say(f"Train on it with: mdt-latent-train --data {shlex.quote(args.out)}")
