"""Properties of the schedules, for any settings."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mdt_latent

quickly = settings(derandomize=True, max_examples=40, deadline=None, database=None)


@quickly
@given(st.integers(2, 200), st.floats(1e-4, 0.5), st.floats(1, 200), st.integers(1, 10))
def test_sigmas_fall_from_the_highest_through_the_lowest_to_zero(steps, low, high, rho):
    sigmas = mdt_latent.sigma_schedule(steps, low, high, rho).tolist()
    assert len(sigmas) == steps + 1 and all(a > b for a, b in pairwise(sigmas))
    assert [sigmas[0], *sigmas[-2:]] == pytest.approx([high, low, 0])
