"""The fast forms against the plain ones, and what the functions refuse."""

import pytest
import torch

from gencore import UserError
from gencore_testing import assert_plain_torch
from seqaware_ddpm import (
    UNet,
    beta_schedule,
    data_transform,
    sample_images,
    sampling_timesteps,
    sequence_aware_loss,
)

BETAS = beta_schedule("linear", beta_start=0.05, beta_end=0.3, num_timesteps=10)


def tiny():
    return UNet(
        8, ch=8, ch_mult=[1, 2], num_res_blocks=1, attn_resolutions=[4], num_groups=2
    ).eval()


def test_hooks_and_torch_func_work():
    assert_plain_torch(tiny(), torch.randn(2, 3, 8, 8), torch.tensor([0, 7]))


@pytest.mark.parametrize(("lamda", "rows"), [(0, 2), (1, 6)])
def test_the_model_is_called_once_and_plain_ddpm_costs_one_pass(lamda, rows):
    calls = []

    def model(x, t):
        calls.append(len(x))
        return x

    x0, t, noise = torch.randn(2, 3, 4, 4), torch.tensor([4, 5]), torch.randn(3, 2, 3, 4, 4)
    sequence_aware_loss(model, x0, t, noise, BETAS, num_consecutive_steps=3, lamda=lamda)
    assert calls == [rows]


def test_uniform_steps_need_not_divide_the_timesteps():
    times = sampling_timesteps(1000, 600)
    assert (len(set(times)), times[:4], times[-1]) == (600, [0, 1, 3, 5], 998)


@pytest.mark.parametrize(
    ("betas", "options", "message"),
    [
        (BETAS, {"steps": 11}, "from 1 to 10"),
        (BETAS, {"steps": 5, "eta": 3.0}, "eta"),
        (BETAS, {"steps": 5, "sample_type": "euler"}, "euler"),
        (BETAS, {"steps": 5, "skip_type": "cubic"}, "cubic"),
        (BETAS, {"steps": 5, "eta": 1.0, "step_noise": torch.zeros(2, 1, 3, 4, 4)}, "step_noise"),
        (beta_schedule("jsd", num_timesteps=10), {"steps": 10}, "no signal"),
    ],
)
def test_sampling_refuses_what_would_give_nan(betas, options, message):
    with pytest.raises(UserError, match=message):
        sample_images(lambda x, t: x, torch.zeros(1, 3, 4, 4), betas, **options)


def test_renoise_stays_at_each_time_and_keeps_nothing_of_the_old_noise():
    signals, clean, seen = (1 - BETAS).cumprod(0), torch.full((1, 3, 4, 4), 0.5), []

    def knows_the_image(x, t):
        seen.append((int(t), (x - signals[t].sqrt() * clean) / (1 - signals[t]).sqrt()))
        return seen[-1][1]

    z = torch.randn(21, *clean.shape)
    x = sample_images(
        knows_the_image, z[0], BETAS, steps=20, sample_type="renoise", step_noise=z[1:]
    )
    assert [t for t, _ in seen] == sorted(2 * list(range(10)), reverse=True)
    torch.testing.assert_close(torch.stack([noise for _, noise in seen[1:]]), z[1:20])
    torch.testing.assert_close(x, clean)


def test_other_refusals():
    with pytest.raises(UserError, match="linear, quad"):
        beta_schedule("cosine")
    with pytest.raises(UserError, match=r"shape \(B, 3, 28, 20\)"):
        UNet(image_size=(28, 20), ch=32)(torch.zeros(1, 3, 20, 28), torch.zeros(1))
    with pytest.raises(UserError, match="exclude"):
        data_transform(torch.zeros(1), logit_transform=True)
