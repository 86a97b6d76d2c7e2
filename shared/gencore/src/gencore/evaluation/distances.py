"""Distances between two sets of features."""

import math

import torch

from gencore.evaluation.statistics import Statistics

_KID_SUBSET_SIZE = 1000
_KID_SUBSETS = 100
_NEIGHBOURS = 3


def frechet_distance(
    mu: torch.Tensor, sigma: torch.Tensor, mu_ref: torch.Tensor, sigma_ref: torch.Tensor
) -> float:
    """‖μ − μ_r‖² + tr(Σ + Σ_r − 2 (Σ Σ_r)^½) in float64 (Heusel et al., 2017)."""
    mu, sigma, mu_ref, sigma_ref = (x.cpu().double() for x in (mu, sigma, mu_ref, sigma_ref))
    # With Σ = A Aᵀ and Σ_r = B Bᵀ, the root's trace is the sum of the singular values of Aᵀ B.
    # Unlike a matrix root, that stays real and accurate with fewer images than features.
    overlap = torch.linalg.svdvals(_factor(sigma).T @ _factor(sigma_ref)).sum()
    distance = (mu - mu_ref).square().sum() + sigma.trace() + sigma_ref.trace() - 2 * overlap
    return float(distance.clamp(min=0))


def _factor(sigma: torch.Tensor) -> torch.Tensor:
    values, vectors = torch.linalg.eigh(sigma)
    real = values > values[-1] * len(values) * torch.finfo(values.dtype).eps
    return vectors[:, real] * values[real].sqrt()


def compare(
    samples: Statistics, reference: Statistics, label: str, is_whole: bool
) -> dict[str, float]:
    """Every score that the two sets allow, named by the features' label.

    Papers take FID against all real images, so only a reference that `is_whole` earns the name.
    """
    distance = frechet_distance(samples.mu, samples.sigma, reference.mu, reference.sigma)
    scores = {"fid" if label == "inception" and is_whole else "fd": distance}
    if samples.rows is not None and reference.rows is not None:
        scores["kid"] = _kernel_distance(samples.rows, reference.rows)
        if min(len(samples.rows), len(reference.rows)) > _NEIGHBOURS:
            scores |= _precision_and_recall(samples.rows, reference.rows)
    return {f"{name}_{label}": value for name, value in scores.items()}


def _kernel_distance(rows: torch.Tensor, reference: torch.Tensor) -> float:
    """KID (Bińkowski et al., 2018), over enough subsets to meet each pair of rows about once."""
    from torch_fidelity.metric_kid import KEY_METRIC_KID_MEAN, kid_features_to_metric

    size = min(_KID_SUBSET_SIZE, len(rows), len(reference))
    subsets = min(_KID_SUBSETS, math.ceil(len(rows) * len(reference) / size**2))
    return kid_features_to_metric(
        rows.double(), reference.double(), kid_subset_size=size, kid_subsets=subsets, verbose=False
    )[KEY_METRIC_KID_MEAN]


def _precision_and_recall(rows: torch.Tensor, reference: torch.Tensor) -> dict[str, float]:
    """Kynkäänniemi et al., 2019."""
    from torch_fidelity.metric_prc import calculate_precision_recall_part

    precision, recall = calculate_precision_recall_part(rows, reference, _NEIGHBOURS, 1000)
    return {"precision": precision, "recall": recall}
