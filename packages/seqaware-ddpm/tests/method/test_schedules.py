"""Properties of the schedules, for any settings."""

from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

import seqaware_ddpm

quickly = settings(derandomize=True, max_examples=40, deadline=None, database=None)


@quickly
@given(st.integers(1, 2000), st.data())
def test_sampling_times_are_as_many_as_asked_and_in_range(total, data):
    steps = data.draw(st.integers(1, total))
    uniform, quad = (seqaware_ddpm.sampling_timesteps(total, steps, k) for k in ("uniform", "quad"))
    assert all(a < b for a, b in pairwise(uniform)) and quad == sorted(quad)
    for times in (uniform, quad):
        assert (len(times), times[0]) == (steps, 0) and times[-1] < total


@quickly
@given(st.sampled_from(["linear", "quad", "const", "jsd", "sigmoid"]), st.integers(2, 2000))
def test_betas_are_rising_shares(name, total):
    betas = seqaware_ddpm.beta_schedule(name, num_timesteps=total)
    assert len(betas) == total and (betas.diff() >= 0).all() and 0 < betas[0] <= betas[-1] <= 1
