"""Properties of the schedules, for any settings."""

from itertools import pairwise
from typing import get_args

from hypothesis import given, settings
from hypothesis import strategies as st

from vqvae_hpu.method.lr_schedule import Schedule, lr_factor

quickly = settings(derandomize=True, max_examples=40, deadline=None, database=None)


@quickly
@given(st.sampled_from(get_args(Schedule)), st.integers(0, 40), st.integers(1, 80))
def test_a_factor_rises_to_one_and_then_never_rises(name, warmup, rest):
    factors = [lr_factor(name, step, warmup, warmup + rest) for step in range(warmup + rest + 5)]
    assert factors[warmup] == 1 and min(factors) >= 0
    assert all(a <= b for a, b in pairwise(factors[: warmup + 1]))
    assert all(a >= b for a, b in pairwise(factors[warmup:]))
