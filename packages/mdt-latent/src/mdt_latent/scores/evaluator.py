"""Scores for each guidance scale: distances to real images, and whether the condition shows."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from gencore import UserError
from gencore.data import DataOptions, Source
from gencore.demo import Scenes, judge, oracle_accuracy
from gencore.evaluation import CopySearch, ImageScorer, Means
from gencore.evaluation import open_reference as open_images_or_statistics
from gencore.outputs import save_image
from gencore.pictures import grid
from mdt_latent.data.transforms import CentreCrop
from mdt_latent.scores.generator import Generated, ImageGenerator, Labels, Network
from mdt_latent.scores.linear_probe import LinearProbe
from mdt_latent.scores.prompts import Prompts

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
    return open_images_or_statistics(reference, options)


class Evaluator:
    """Made before training, so that whatever is missing shows at once. All ranks work together.

    Images are scored as they are generated, and never read from a folder. A model whose condition
    has an encoder needs `prompts`; the oracle also judges its pictures for the `unseen` ones.
    """

    def __init__(
        self,
        generator: ImageGenerator,
        model: Network,
        reference: Source | Path | None,
        *,
        oracle: bool = False,
        probe: bool = False,
        cache_dir: Path | None = None,
        prompts: Prompts | None = None,
        unseen: Prompts | None = None,
    ) -> None:
        self._generator, self._oracle, self._unseen = generator, oracle, unseen
        options, world = generator.options, generator.world
        self._seeds = options.seed_list()[world.rank :: world.size]
        own = prompts and prompts.cycled(range(world.rank, options.num_samples, world.size))
        self._labels: Labels = own.vectors if own else None
        self._captions = own.captions if own else None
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
            self._probe = LinearProbe(reference, crop, model.num_classes, generator)

    def score(
        self,
        model: Network,
        scale: float,
        folder: Path | None = None,
        search: CopySearch | None = None,
    ) -> tuple[dict[str, float], Image.Image]:
        """The scores, named by their scale if it guides, and a grid of the first seeds' images."""
        shares = Means()
        shown: list[Tensor] = []

        def images() -> Iterator[Tensor]:
            captions = iter(self._captions or ())
            for batch in self._generator.batches(model, self._seeds, self._labels, scale):
                hits = {}
                if self._oracle:
                    asked = list(islice(captions, len(batch.images))) or None
                    hits["oracle"] = judge(batch.images, labels=batch.labels, captions=asked)
                if self._probe and batch.labels is not None:
                    hits["probe_accuracy"] = self._probe.classify(batch.images) == batch.labels
                shares.add(len(batch.images), **hits)
                if folder:
                    self._save(batch, folder)
                shown.extend(batch.images[: _GRID_IMAGES - len(shown)])
                yield search.add(batch.images) if search else batch.images

        batches = images()
        scores = self._scorer.score(batches) if self._scorer else {}
        for _ in batches:  # without a scorer, nothing has drawn them yet
            pass
        scores |= shares.total(self._generator.world)
        oracle = scores.pop("oracle", None)
        suffix = "" if scale == 1 else f"_{scale_name(scale)}"
        named = {k if k.endswith("_count") else k + suffix: v for k, v in scores.items()}
        named |= {"probe_accuracy_real": self._probe.held_out_accuracy} if self._probe else {}
        if oracle is not None:  # the plain name ends up with the last scale's, which sampling uses
            named |= {f"oracle_accuracy{end}": oracle for end in (f"_{scale_name(scale)}", "")}
        if self._unseen:
            vectors, captions = self._unseen
            drawn = self._generator.batches(model, range(len(captions)), vectors, scale)
            pictures = torch.cat([batch.images for batch in drawn])
            named["oracle_accuracy_unseen"] = oracle_accuracy(pictures, captions=captions)
        return named, self._grid(shown, model)

    def _grid(self, own: list[Tensor], model: Network) -> Image.Image:
        world, codec = self._generator.world, self._generator.codec
        side = model.input_size * (codec.factor if codec else 1)
        rows = torch.stack(own) if own else torch.empty(0, 3, side, side, dtype=torch.uint8)
        places = torch.arange(len(rows)) * world.size + world.rank
        return grid(world.concatenate(rows)[world.concatenate(places).argsort()[:_GRID_IMAGES]])

    def _save(self, batch: Generated, folder: Path) -> None:
        for seed, image in zip(batch.seeds, batch.images, strict=True):
            thousand = f"{seed - seed % 1000:06d}" if self._generator.options.subdirs else ""
            save_image(image, folder / thousand / f"{seed:06d}.png")
