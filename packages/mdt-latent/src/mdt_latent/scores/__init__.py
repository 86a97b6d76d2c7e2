"""Scores and previews."""

from gencore.evaluation import frechet_distance
from mdt_latent.scores.evaluator import Evaluator, open_reference, scale_name

__all__ = ["Evaluator", "frechet_distance", "open_reference", "scale_name"]
