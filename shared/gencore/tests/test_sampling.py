"""The multistep solver on Gaussian data, whose denoiser and trajectories are known exactly."""

import math

import pytest
import torch

from gencore.sampling import ipndm_sample

SPREAD = 0.5


def error(steps):
    calls = []

    def denoise(x, sigma):
        calls.append(sigma)
        return x * SPREAD**2 / (SPREAD**2 + sigma**2)

    sigmas = (torch.linspace(80 ** (1 / 7), 0.002 ** (1 / 7), steps + 1) ** 7).tolist()
    found = ipndm_sample(denoise, torch.ones(1, dtype=torch.float64), sigmas).item()
    assert calls == sigmas[:-1]
    return abs(found * math.hypot(80, SPREAD) / math.hypot(0.002, SPREAD) - 1)


def test_it_follows_the_exact_trajectory_with_one_call_a_step():
    assert error(15) < 0.03


def test_it_is_of_second_order_on_edms_uneven_levels():
    assert error(100) / error(200) == pytest.approx(4, rel=0.1)


def test_on_even_levels_a_step_with_four_slopes_integrates_a_cubic_exactly():
    def end(sigmas):
        return ipndm_sample(
            lambda x, sigma: x - sigma * 4 * sigma**3, torch.zeros(1).double(), sigmas
        )

    assert (end([6, 5, 4, 3, 2]) - end([6, 5, 4, 3])).item() == pytest.approx(2**4 - 3**4)


def test_a_step_to_zero_leaves_no_noise():
    assert ipndm_sample(lambda x, sigma: 0 * x + sigma, torch.ones(1), [4, 2, 0.5, 0]) == 0.5
