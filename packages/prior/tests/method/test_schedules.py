"""Properties of the schedules, for any settings."""

from itertools import pairwise

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import prior

quickly = settings(derandomize=True, max_examples=40, deadline=None, database=None)


@quickly
@given(st.lists(st.floats(0, 1, width=32), min_size=2, max_size=20))
def test_the_signal_falls_within_its_clamp(times):
    signal = prior.alpha_bar(torch.tensor(sorted(times)))
    assert (signal.diff() <= 1e-7).all()
    assert signal.min() >= torch.tensor(0.0001) and signal.max() <= torch.tensor(0.9999)


@quickly
@given(st.integers(0, 50), st.floats(1e-6, 1))
def test_the_rate_rises_to_its_setting_and_stays(warmup, lr):
    rates = [prior.learning_rate(step, lr=lr, warmup_steps=warmup) for step in range(1, 60)]
    assert all(a < b for a, b in pairwise(rates[: warmup + 1]))
    assert set(rates[warmup:]) == {lr}
