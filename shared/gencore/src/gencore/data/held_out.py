"""Choosing held-out samples that training does not see, not even as a copy."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gencore.data.order import name_hash, spread
from gencore.data.source import IndexedSource, Transform
from gencore.data.twins import are_twins, sketches, worth_comparing

USUAL_SHARE = 0.02
FOR_A_VERDICT = 20
_ENOUGH = 500  # samples, of which no more are ever measured by default
_MOST_WITH_TWINS = 0.25  # of the data


class Share(NamedTuple):
    """Samples by their keys, which a cache of them has too."""

    measured: list[str]
    left_out: list[str]
    """Of training: the measured ones, their twins, and the rest of a large share."""


def flags(source: IndexedSource, keys: Iterable[str]) -> np.ndarray:
    wanted = set(keys)
    return np.array([source.key(index) in wanted for index in range(len(source))], bool)


def choose_share(
    source: IndexedSource,
    transform: Transform,
    share: float | None,
    most_measured: int,
    *,
    by_name: bool,
) -> Share:
    """A `share` of None is 2%, but enough for a verdict if that is at most a tenth."""
    if by_name:
        keys = map(source.key, range(len(source)))
        chosen = [key for key in keys if name_hash(key) < (share or USUAL_SHARE)]
        return Share(chosen, chosen)
    count, most_measured = len(source), max(most_measured, _ENOUGH)
    distinct = 0 if share else min(FOR_A_VERDICT, count // 10)
    wanted = round(share * count) if share else min(round(USUAL_SHARE * count), most_measured)
    order = np.argsort([name_hash(source.key(index)) for index in range(count)], kind="stable")
    candidates = order[: 2 * min(max(wanted, 4 * distinct), most_measured)].tolist()
    if not candidates:
        return Share([], [])
    compared = np.union1d(worth_comparing(source, source, candidates), candidates)
    known = sketches(source, transform, compared.tolist())
    room, unmirrored = math.ceil(max(_MOST_WITH_TWINS * count, 1.5 * wanted)), known[:, 0].copy()

    measured, left_out = list[int](), set[int]()
    for index in candidates:
        if len(measured) == most_measured or (
            len(left_out) >= wanted and len(measured) >= distinct
        ):
            break
        twins = compared[are_twins(known[np.searchsorted(compared, index)], unmirrored)].tolist()
        # What cannot be read has no twins, and what very many resemble belongs in training.
        if twins and index not in left_out and len(left_out.union(twins)) <= min(room, count - 1):
            measured.append(index)
            left_out.update(twins)
    if len(measured) == most_measured:
        others = [index for index in order.tolist() if index not in left_out]
        left_out.update(others[: max(wanted - len(left_out), 0)])
    return Share(*([source.key(index) for index in sorted(some)] for some in (measured, left_out)))


def seen_in_training(
    held_out: IndexedSource, training: IndexedSource, transform: Transform, count: int
) -> tuple[list[str], list[str]]:
    """The keys of `count` samples from all over `held_out`, and of those that have a twin."""
    some = spread(len(held_out), min(count, len(held_out))).tolist()
    compared = worth_comparing(training, held_out, some).tolist()
    known = sketches(training, transform, compared)[:, 0].copy()
    own = zip(some, sketches(held_out, transform, some), strict=True)
    seen = [held_out.key(index) for index, one in own if are_twins(one, known).any()]
    return [*map(held_out.key, some)], seen
