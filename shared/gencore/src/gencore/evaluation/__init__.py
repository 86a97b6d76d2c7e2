"""Scores for images: distances between sets in a feature space, and between pairs of pictures."""

from typing import TYPE_CHECKING

from gencore.lazy import export_lazily

if TYPE_CHECKING:
    from gencore.evaluation.distances import frechet_distance
    from gencore.evaluation.features import Features, load_features
    from gencore.evaluation.scorer import ImageScorer

__all__ = ["Features", "ImageScorer", "frechet_distance", "load_features"]

export_lazily(
    __name__,
    {
        "distances": ["frechet_distance"],
        "features": ["Features", "load_features"],
        "scorer": ["ImageScorer"],
    },
)
