"""Statistics of features over all ranks, and the distances between two sets of them."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from gencore.errors import UserError
from gencore.processes.world import World

KEPT_ROWS = 10_000
_KID_SUBSET_SIZE = 1000
_KID_SUBSETS = 100
_NEIGHBOURS = 3


@dataclass(frozen=True)
class Statistics:
    mu: torch.Tensor
    sigma: torch.Tensor
    count: int | None = None
    rows: torch.Tensor | None = None
    """A uniform draw from the set, for the scores that a mean and covariance cannot give."""


class Means:
    """The means of scores over all samples, from batches of any size on any number of ranks."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)

    def add(self, count: int, **scores: torch.Tensor) -> None:
        """Each score has a value for each of the batch's `count` samples, or is their mean."""
        self._sums["sample_count"] += count
        for name, values in scores.items():
            self._sums[name] += float(values.cpu().double().expand(count).sum())

    def total(self, world: World) -> dict[str, float]:
        """Each mean, and `sample_count`. Collective; some ranks may have had no sample."""
        sums: Counter[str] = Counter()
        for of_rank in world.gather(self._sums):
            sums.update(of_rank)
        if not (count := round(sums.pop("sample_count", 0))):
            raise UserError("None of the samples to score could be read. Ask for more of them.")
        return {**{name: value / count for name, value in sums.items()}, "sample_count": count}


def summarise(batches: Iterable[torch.Tensor], width: int, world: World, what: str) -> Statistics:
    """The statistics of every rank's (B, width) batches together. Collective."""
    count = 0
    total = torch.zeros(width, dtype=torch.float64)
    products = torch.zeros(width, width, dtype=torch.float64)
    reservoir = _Reservoir(width, seed=world.rank)
    for batch in batches:
        rows = batch.cpu().double()  # on the CPU, since not every device has float64
        count += len(rows)
        total += rows.sum(0)
        products.addmm_(rows.T, rows)
        reservoir.add(rows.float())

    count = int(world.sum(torch.tensor(count)))
    if count < 2:
        raise UserError(f"A score needs at least 2 {what}, but there are {count}. Use more.")
    mu = world.sum(total) / count
    sigma = (world.sum(products) - count * torch.outer(mu, mu)) / (count - 1)
    return Statistics(mu, sigma, count, reservoir.collect(world))


class _Reservoir:
    """Keeps the rows that drew the lowest lots: the first rows would do badly on sorted data."""

    def __init__(self, width: int, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.rows = [torch.empty(0, width)]
        self.lots = torch.empty(0, dtype=torch.float64)

    def add(self, rows: torch.Tensor) -> None:
        lots = torch.rand(len(rows), generator=self.generator, dtype=torch.float64)
        self.rows.append(rows)
        self.lots = torch.cat([self.lots, lots])
        if len(self.lots) >= 2 * KEPT_ROWS:
            self._thin(self.lots)

    def collect(self, world: World) -> torch.Tensor:
        self._thin(world.concatenate(self.lots))
        return world.concatenate(self.rows[0])

    def _thin(self, rivals: torch.Tensor) -> None:
        keep = self.lots <= rivals.kthvalue(min(KEPT_ROWS, len(rivals))).values
        self.rows, self.lots = [torch.cat(self.rows)[keep]], self.lots[keep]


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
