"""Feature rows and scores, summed up in memory that does not grow with their number."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from gencore.errors import UserError
from gencore.processes.world import World

KEPT_ROWS = 10_000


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
