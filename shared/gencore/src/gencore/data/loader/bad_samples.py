"""Samples that are not used: counting them, naming them, and telling when there are too many."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gencore.console import warn
from gencore.data.source import Source
from gencore.errors import RunError, UserError

BAD = "skipped_samples"
BROKEN = "broken_shards"
EMPTY = "empty_shards"
FILTERED = "filtered"

MAX_NAMED = 20
_MAX_REASONS = 50


class Skip(NamedTuple):
    """A sample or shard that gave nothing. The reason of a filtered sample is its rule."""

    kind: str
    key: str
    reason: str


@dataclass
class Tally:
    """How many samples were usable, and what became of the others."""

    usable: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    reasons: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    """The first few bad samples and broken shards, each with its reason."""

    def add(self, skip: Skip) -> None:
        self.counts[f"{FILTERED}/{skip.reason}" if skip.kind == FILTERED else skip.kind] += 1
        if skip.kind in (BAD, BROKEN):
            self._explain({skip.reason: 1}, {skip.key: skip.reason})

    def merge(self, other: "Tally") -> None:
        self.usable += other.usable
        self.counts.update(other.counts)
        self._explain(other.reasons, other.examples)

    def _explain(self, reasons: Mapping[str, int], examples: Mapping[str, str]) -> None:
        for reason, count in reasons.items():
            if reason in self.reasons or len(self.reasons) < _MAX_REASONS:
                self.reasons[reason] += count
        for key, reason in examples.items():
            if len(self.examples) <= MAX_NAMED:
                self.examples.setdefault(key, reason)

    @classmethod
    def total(cls, tallies: Iterable[dict]) -> "Tally":
        """The sum of tallies that travelled as JSON, in the form that `vars` gives."""
        total = cls()
        for tally in tallies:
            total.merge(cls(**tally))
        return total

    @property
    def tried(self) -> int:
        return self.usable + self.counts[BAD]

    @property
    def dropped(self) -> dict[str, int]:
        """The filtered samples, by rule."""
        prefix = f"{FILTERED}/"
        names = sorted(name for name in self.counts if name.startswith(prefix))
        return {name.removeprefix(prefix): self.counts[name] for name in names}

    def losses(self) -> str:
        """For messages: "40 dropped by min_size, 3 skipped as bad"."""
        parts = [f"{count:,} dropped by {rule}" for rule, count in self.dropped.items()]
        labels = {BAD: "skipped as bad", BROKEN: "broken shard(s)", EMPTY: "empty shard(s)"}
        parts += [f"{self.counts[k]:,} {label}" for k, label in labels.items() if self.counts[k]]
        return ", ".join(parts)

    def causes(self) -> str:
        """The commonest reasons, one to a line."""
        keys = {reason: f", as in {key}" for key, reason in reversed(self.examples.items())}
        common = self.reasons.most_common(3)
        return "".join(f"\n  {count:,} × {why}{keys.get(why, '')}" for why, count in common)

    def nothing_usable(self, name: str, where: str = "") -> UserError:
        way_out = "Loosen the filter or check" if self.dropped else "Check"
        return UserError(
            f"No usable sample in {name}{where}: {self.losses() or 'it is empty'}. "
            f"{way_out} the data.{self.causes()}"
        )

    def require_all_shards(self, source: Source, outcome: str, *, whole: bool = True) -> None:
        """A pass that lacks a shard, or too many samples, must not be taken for a whole one."""
        if self.counts[BROKEN] and not source.may_lack_shards:
            raise RunError(
                f"{outcome}, as {self.counts[BROKEN]:,} shard(s) failed. Run the same command to "
                f"try them again, or add --source.skip-broken-shards.{self.causes()}"
            )
        self.check_bad_share(source.name, source.max_bad_share, whole=whole)

    def check_bad_share(self, name: str, share: float, *, whole: bool = False) -> None:
        """Refuse too many bad samples. Short of the `whole` set, bad luck is allowed for."""
        margin = 0 if whole else 5 * math.sqrt(self.tried * share * (1 - share))
        if self.counts[BAD] > share * self.tried + margin:
            raise UserError(
                f"{self.counts[BAD]:,} of {self.tried:,} samples read from {name} are bad, and at "
                f"most {share:.0%} may be. Repair or remove them, or add "
                f"{accepting(self.counts[BAD] / self.tried)}.{self.causes()}"
            )


def accepting(share: float) -> str:
    """The flag that accepts this share of unusable samples, with room for an estimate's error."""
    return f"--source.max-bad-share {min(math.ceil(30 * share) / 20, 1):g} to go on without them"


class SkipLimits(NamedTuple):
    """How many skips of each kind may come in a row; after `seconds`, a tenth as many."""

    skips: Mapping[str, float]
    seconds: float


AT_START = SkipLimits({BAD: 256, FILTERED: 20_000, BROKEN: 20, EMPTY: 200}, seconds=10)
IN_TRAINING = SkipLimits({BAD: 10_000, FILTERED: 10**6, BROKEN: 100, EMPTY: 10_000}, seconds=600)


class SkipStreak:
    """Ends a search for the next usable sample that would otherwise go on for ever."""

    def __init__(self, name: str, limits: SkipLimits = IN_TRAINING) -> None:
        self._name, self._limits = name, limits
        self._kinds: Counter[str] = Counter()

    def end(self) -> None:
        self._kinds.clear()

    def add(self, skip: Skip) -> None:
        if not self._kinds:
            self._tally, self._since = Tally(), time.monotonic()
        self._tally.add(skip)
        self._kinds[skip.kind] += 1
        slow = time.monotonic() - self._since > self._limits.seconds
        if self._kinds[skip.kind] >= self._limits.skips[skip.kind] / (10 if slow else 1):
            where = f" after {self._kinds.total():,} tries in a row"
            raise self._tally.nothing_usable(self._name, where)

    def add_broken_shards(self, tally: Tally) -> None:
        """A single pass must end when shard after shard fails, not call what came of it whole."""
        if tally.usable:
            self.end()
        elif tally.counts[BROKEN]:
            self.add(Skip(BROKEN, *list(tally.examples.items())[-1]))


class Warnings:
    """Names each bad sample or broken shard once, up to a number of lines."""

    def __init__(self) -> None:
        self.named: dict[str, str] = {}

    def name(self, examples: Mapping[str, str], *, every_rank: bool = True) -> None:
        for key, reason in examples.items():
            if key in self.named or len(self.named) > MAX_NAMED:
                continue
            self.named[key] = reason
            if len(self.named) > MAX_NAMED:
                warn("more is skipped; from here on it is only counted.", every_rank=every_rank)
            else:
                warn(f"skipped {key}: {reason}", every_rank=every_rank)
