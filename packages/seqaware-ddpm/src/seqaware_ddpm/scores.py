"""Judging samples: by their distance from real images, or by the demo's oracle."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gencore.data import DataOptions, Source, cache_folder
from gencore.demo import judge
from gencore.evaluation import ImageScorer
from gencore.processes import World
from seqaware_ddpm.config import Evaluation
from seqaware_ddpm.design import Architecture
from seqaware_ddpm.images import Squares, open_images
from seqaware_ddpm.pickled_statistics import read_pickled_statistics


def open_reference(name: str, options: DataOptions, size: int) -> Source | Path:
    """Real images, or the path of their statistics."""
    if name.lower().endswith((".npz", ".npy")):
        return Path(name).expanduser()
    return open_images(name, options, size)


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
    counts = torch.zeros(2, dtype=torch.int64)
    for images in batches:
        counts += torch.tensor([int(judge(images.expand(-1, 3, -1, -1)).sum()), len(images)])
    accepted, seen = world.sum(counts).tolist()
    return {"oracle_accuracy": accepted / seen, "sample_count": seen}
