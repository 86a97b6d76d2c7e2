"""Scores of reconstructions, over all ranks: in `vqvae-hpu-eval`, and during training."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from gencore import UserError
from gencore.commands import check_held_out, opened, record_evaluation, score_images
from gencore.console import warn
from gencore.data import scan
from gencore.demo import judge
from gencore.evaluation import ImageScorer
from gencore.processes import World, on_every_rank
from vqvae_hpu.data.perceptual import Perceptual
from vqvae_hpu.data.transforms import images_and_masks, to_signed
from vqvae_hpu.flags import Evaluate
from vqvae_hpu.inputs import dataset_for
from vqvae_hpu.method.code_revival import quantizers
from vqvae_hpu.pipeline import Pipeline, load
from vqvae_hpu.psnr_ssim import psnr, ssim

T = TypeVar("T")

_WAYS_OUT = "Or use --perceptual-net timm/resnet18.a1_in1k, or none."


@on_every_rank
def evaluate(args: Evaluate) -> dict[str, Any]:
    with opened(args, load) as (model, world):
        dataset, size = dataset_for(model, args, held_out=True), model.network.image_size
        source, layout = dataset.source, dataset.transform.layout

        def make_scorer(features: str) -> ImageScorer:
            options = args.given("feature_size", "batch_size", reference_count="num")
            options["transform"] = replace(dataset.transform, masks=False)
            return ImageScorer(features, source, world, image_size=size, **options)

        net, features = ("none", "demo") if layout == "demo" else ("vgg", "inception")
        perceptual = _optional(lambda n: Perceptual(n, _WAYS_OUT), args.perceptual_net, net, world)
        scorer = _optional(make_scorer, args.features, features, world)
        reading = args.given("batch_size", "workers", limit="num")
        batches = scan(source, dataset.transform, world, **reading)
        scores = score(model, batches, world, perceptual, scorer, is_demo=layout == "demo")
    held_out = check_held_out(model.saved, source.name, source, every_split=layout == "imagenetS")
    how = {"data": source.name, "held_out": held_out, "image_size": size}
    how |= {key: getattr(args, key) for key in ("features", "feature_size", "perceptual_net")}
    return record_evaluation(args.model, model.saved, scores, how, world)


@torch.no_grad()
def score(
    model: Pipeline,
    batches: Iterable[dict[str, Any]],
    world: World,
    perceptual: Perceptual | None,
    scorer: ImageScorer | None = None,
    *,
    is_demo: bool,
) -> dict[str, Any]:
    """How well this rank's `batches` and the others' are reconstructed, and which codes serve."""
    usage = {
        prefix: torch.zeros(len(model.network.v_patch_nums), quantizer.vocab_size).double()
        for prefix, quantizer in quantizers(model.network).items()
    }

    def judged() -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        for batch in batches:
            images, masks = images_and_masks(batch)
            with world.autocast():
                decoded = model.generate(tokens := model.network.encode(images, masks))
            each = {"psnr": psnr(decoded, batch["image"]), "ssim": ssim(decoded, batch["image"])}
            if perceptual:
                each[perceptual.label] = perceptual(images, to_signed(decoded))
            if is_demo:
                captions = [one for (one,) in batch["captions"]]
                each["oracle_accuracy"] = judge(decoded.cpu(), captions=captions)
            for counts, maps in zip(usage.values(), tokens, strict=False):
                for row, codes in zip(counts, maps or (), strict=True):
                    row += codes.cpu().flatten().bincount(minlength=len(row))
            yield decoded, each

    scores = score_images(judged(), world, scorer)
    for prefix, counts in ((prefix, world.sum(own)) for prefix, own in usage.items()):
        entropy = torch.special.entr(counts.sum(0) / counts.sum()).sum()
        scores[f"{prefix}codebook_usage"] = float(counts.any(0).double().mean())
        scores[f"{prefix}codebook_perplexity"] = float(entropy.exp())
        scores[f"{prefix}codebook_usage_by_scale"] = (counts > 0).double().mean(1).tolist()
    return {**scores, "images": scores["sample_count"]}


def _optional(make: Callable[[str], T], asked: str | None, usual: str, world: World) -> T | None:
    """A network that was asked for must load. Without the usual one, its score is left out."""
    if (asked or usual) == "none":
        return None
    made = None
    try:
        made = make(asked or usual)
    except UserError as error:
        if asked:
            raise
        warn(f"the scores from {usual} are left out. {error}")
    return None if world.any(made is None) else made
