"""`mdt-latent-export`: the averaged weights, for this package, the originals or ONNX."""

import json
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gencore import UserError
from gencore.commands import Card, OnnxSampler, checked_samples, load_model, write_export
from gencore.console import say
from gencore.data import Source
from gencore.sharing import shareable
from mdt_latent.data.codecs import PIXELS, Autoencoder, Codec
from mdt_latent.data.conditions import CAPTION, EMBEDDING
from mdt_latent.evaluate import training_images
from mdt_latent.flags import Export
from mdt_latent.method.conv_dit import ConvDiT
from mdt_latent.original.checkpoints import as_checkpoint, latest_in
from mdt_latent.pipeline import Pipeline, load
from mdt_latent.prompts import read_prompts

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


def export(args: Export) -> None:
    model = load_model(args, load)
    content: Any = None
    if args.format != "safetensors":
        content = _as_onnx(model) if args.format == "onnx" else _for_the_original(model, args)
    card = replace(_card(model), draw=partial(checked_samples, args, load, training_images, _draw))
    write_export(replace(args, model=str(latest_in(args.model))), model.saved, content, card)


def _for_the_original(model: Pipeline, args: Export) -> dict[str, Any]:
    if isinstance(model.network, ConvDiT):
        raise UserError(
            f"{args.model} is a ConvDiT, whose layers the code of TREAD and MaskDiT does not have. "
            "Use --format safetensors."
        )
    if model.condition.encoder:
        raise UserError(
            f"{args.model} has the condition {model.condition.kind}, and the code of TREAD and "
            "MaskDiT knows only classes. Use --format safetensors."
        )
    maskdit = args.format == "maskdit" or bool(model.network.decoder_blocks)
    say(f"The file has the format of {'MaskDiT' if maskdit else 'TREAD'}.")
    return as_checkpoint(model.saved, model.state_dict(), maskdit=maskdit)


def _as_onnx(model: Pipeline) -> OnnxSampler:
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
        is_vae = isinstance(codec, Autoencoder)
        return Codec().decode(codec.network.decode(z).sample if is_vae else z)  # type: ignore[attr-defined]

    def solve(denoise: Any, noise: Any) -> Tensor:
        return model.run_sampler(lambda x, sigma: denoise(x, [sigma]), noise, model.options)

    shape = network.in_channels, network.input_size, network.input_size
    modules = [network, *([codec.network] if isinstance(codec, Autoencoder) else [])]
    return OnnxSampler(shape, solve, estimate, finish, modules, conditions, example)


def _draw(model: Pipeline, count: int, source: Source | None) -> Tensor:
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
    side, codec = f"{network.input_size} × {network.input_size}", shareable(model.space.codec)
    space = f"{side} pixels" if codec == PIXELS else f"{side} latents of {codec or 'a codec'}"
    takes = {
        "class": f"one of {len(model.space.classes) or network.num_classes} classes",
        CAPTION: "a prompt",
        EMBEDDING: "an image's embedding",
    }
    first = {"class": "[0], ", CAPTION: f'["{_PROMPT}"], '}.get(condition.kind, "")
    name, size = json.dumps(shareable(condition.encoder)), condition.image_size
    return Card(
        f"{kind}. It draws {space} for {takes.get(condition.kind, 'no condition')}.",
        _FLOW_LINKS if is_flow else None,
        f'model.generate({first}num=4, pil=True)[0].save("sample.png")',
        vectors=_VECTORS.get(condition.kind, "").format(name=name, size=size, prompt=_PROMPT),
    )
