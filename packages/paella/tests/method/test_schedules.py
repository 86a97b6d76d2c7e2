"""Properties of the schedules, for any settings."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paella

quickly = settings(derandomize=True, max_examples=40, deadline=None, database=None)


@quickly
@given(st.integers(1, 300), st.floats(1e-6, 1), st.booleans())
def test_one_cycle_never_falls_and_stays_in_range(total, lr, finetune):
    rates, betas = zip(
        *(paella.one_cycle(k, total, lr, finetune) for k in range(total + 3)), strict=True
    )
    assert all(a <= b * (1 + 1e-12) for a, b in pairwise(rates))
    assert rates[0] >= lr / 25.001 and rates[-1] == lr
    assert min(betas) >= 0.85 - 1e-12 and max(betas) == pytest.approx(betas[-1]) == 0.95


@pytest.mark.parametrize("warmup", [30, 0.3])
def test_the_warm_up_moves_the_peak(warmup):
    rates = [paella.one_cycle(step, 100, 1.0, warmup=warmup) for step in range(100)]
    assert rates[28].lr < 1 and rates[29] == pytest.approx((1, 0.85)) and rates[30].beta1 > 0.85
