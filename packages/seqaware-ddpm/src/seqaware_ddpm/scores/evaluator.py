"""Judging samples: by their distance from real images, or by the demo's oracle."""

import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from gencore.data import DataOptions, Source, cache_folder
from gencore.demo import judge
from gencore.evaluation import ImageScorer, Means
from gencore.evaluation import open_reference as open_images_or_statistics
from gencore.processes import World
from seqaware_ddpm.config import Architecture, Evaluation
from seqaware_ddpm.data.images import Squares, open_images
from seqaware_ddpm.original.pickled_statistics import read_pickled_statistics


def open_reference(name: str, options: DataOptions, size: int) -> Source | Path:
    """Real images, or the path of their statistics."""
    return open_images_or_statistics(name, options, partial(open_images, size=size))


def make_scorer(
    reference: Source | Path, settings: Evaluation, sizes: Architecture, world: World
) -> ImageScorer:
    """Loads the features and the reference now, so that what is missing shows before sampling."""
    if isinstance(reference, Path) and reference.suffix.lower() == ".npy":
        with tempfile.TemporaryDirectory() as folder:
            plain = Path(folder, f"{reference.stem}.npz")
            np.savez(plain, **read_pickled_statistics(reference))
            return make_scorer(plain, settings, sizes, world)
    return ImageScorer(
        settings.features,
        reference,
        world,
        image_size=sizes.image_size,
        reference_count=settings.reference_count or settings.num,
        cache_dir=cache_folder() / "statistics",
        feature_size=settings.feature_size,
        transform=Squares(sizes.image_size, channels=sizes.channels),
    )


def oracle_scores(batches: Iterable[Tensor], world: World) -> dict[str, float]:
    """The share of all ranks' images that are a well-formed scene. Collective."""
    means = Means()
    for images in batches:
        means.add(len(images), oracle_accuracy=judge(images.expand(-1, 3, -1, -1)))
    return means.total(world)
