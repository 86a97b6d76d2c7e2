"""Scores for each guidance scale: distances to real images, and whether the class shows."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from gencore import UserError
from gencore.data import DataOptions, Source, open_source
from gencore.demo import Scenes, judge
from gencore.evaluation import ImageScorer, frechet_distance
from gencore.pictures import grid, save_picture, to_picture
from mdt_latent.generating import Generated, Generator
from mdt_latent.model import DiT
from mdt_latent.probe import Probe
from mdt_latent.rows import CentreCrop

__all__ = ["Evaluator", "frechet_distance", "open_reference", "scale_name"]

_GRID_IMAGES = 16


def scale_name(scale: float) -> str:
    return "unguided" if scale == 1 else f"cfg{scale:g}"


def open_reference(
    reference: str | None, options: DataOptions, *, is_demo: bool, image_size: int, flag: str
) -> Source | Path:
    if reference is None:
        if is_demo:
            return Scenes(image_size, split="held_out", count=720)
        raise UserError(
            f"A distance needs real images or their statistics (.npz). Name them with {flag}."
        )
    if reference.lower().endswith(".npz"):
        if not os.path.isfile(os.path.expanduser(reference)):
            raise UserError(f"The statistics file {reference} does not exist. Check {flag}.")
        return Path(reference)
    return open_source(reference, options)


class Evaluator:
    """Made before training, so that whatever is missing shows at once. All ranks work together.

    Images are scored as they are generated, and never read from a folder.
    """

    def __init__(
        self,
        generator: Generator,
        model: DiT,
        reference: Source | Path | None,
        *,
        oracle: bool = False,
        probe: bool = False,
        cache_dir: Path | None = None,
    ) -> None:
        self._generator, self._oracle = generator, oracle
        options, world = generator.options, generator.world
        self._seeds = options.seed_list()[world.rank :: world.size]
        self._labels = None
        if options.class_idx is not None:
            label = generator.space.label(options.class_idx, model.num_classes)
            self._labels = [label] * len(self._seeds)
        self._scorer = self._probe = None
        if reference is None:
            return
        if options.num_samples < 2:
            raise UserError("A distance needs `num_samples` of 2 or more.")
        assert generator.codec is not None
        crop = CentreCrop(model.input_size * generator.codec.factor)
        self._scorer = ImageScorer(
            options.features,
            reference,
            world,
            image_size=crop.size,
            reference_count=options.reference_count,
            cache_dir=cache_dir,
            feature_size=options.feature_size,
            batch_size=options.feature_batch_size,
            transform=crop,
        )
        if probe:
            self._probe = Probe(reference, crop, model.num_classes, generator)

    def score(
        self, model: DiT, scale: float, folder: Path | None = None
    ) -> tuple[dict[str, float], Image.Image]:
        """The scores, named by their scale if it guides, and a grid of the first seeds' images."""
        world, options = self._generator.world, self._generator.options
        hits = torch.zeros(2)
        shown: list[Tensor] = []

        def images() -> Iterator[Tensor]:
            for batch in self._generator.batches(model, self._seeds, self._labels, scale):
                if self._oracle:
                    hits[0] += judge(batch.images, labels=batch.labels).sum()
                if self._probe and batch.labels is not None:
                    hits[1] += (self._probe.classify(batch.images) == batch.labels).sum()
                if folder:
                    self._save(batch, folder)
                shown.extend(batch.images[: _GRID_IMAGES - len(shown)])
                yield batch.images

        if self._scorer:
            scores = self._scorer.score(images())
        else:
            scores = {"sample_count": sum(world.gather(sum(map(len, images()))))}
        shares = (world.sum(hits).double() / options.num_samples).tolist()
        scores |= {"probe_accuracy": shares[1]} if self._probe else {}
        suffix = "" if scale == 1 else f"_{scale_name(scale)}"
        named = {k if k.endswith("_count") else k + suffix: v for k, v in scores.items()}
        named |= {"probe_accuracy_real": self._probe.held_out_accuracy} if self._probe else {}
        if self._oracle:  # the plain name ends up with the last scale's, which sampling uses
            named |= {f"oracle_accuracy{end}": shares[0] for end in (f"_{scale_name(scale)}", "")}
        return named, self._grid(shown, model)

    def _grid(self, own: list[Tensor], model: DiT) -> Image.Image:
        world, codec = self._generator.world, self._generator.codec
        side = model.input_size * (codec.factor if codec else 1)
        rows = torch.stack(own) if own else torch.empty(0, 3, side, side, dtype=torch.uint8)
        places = torch.arange(len(rows)) * world.size + world.rank
        return grid(world.concatenate(rows)[world.concatenate(places).argsort()[:_GRID_IMAGES]])

    def _save(self, batch: Generated, folder: Path) -> None:
        for seed, image in zip(batch.seeds, batch.images, strict=True):
            thousand = f"{seed - seed % 1000:06d}" if self._generator.options.subdirs else ""
            save_picture(to_picture(image), folder / thousand / f"{seed:06d}.png")
