"""The fast paths compute what the benchmarks' baseline does, and work at full size."""

from functools import partial

import prior_baseline as baseline
import pytest
import torch

import gencore_equivalence as shared
import prior
from gencore_testing import assert_plain_torch, relative_error

SIZES = {"image_dim": 12, "hidden_dim": 16, "time_dim": 8, "num_blocks": 3}


def new_model():
    torch.manual_seed(0)
    return prior.PriorModel(**SIZES)


def as_baseline(model):
    plain = baseline.Prior(**SIZES)
    plain.load_state_dict(model.state_dict())
    return plain


def inputs(width=12, count=6):
    """image, text, t and noise."""
    torch.manual_seed(1)
    image, text, noise = torch.randn(3, count, width)
    return image, text, torch.rand(count), noise


def blocks_of(model):
    return model.blocks


def loss_of(net, count=6):
    return prior.prior_loss(net, *inputs(count=count), torch.arange(count) < 2).loss


def assert_same_gradients(model, expected):
    for name, parameter in model.named_parameters():
        assert relative_error(parameter.grad, expected.get_parameter(name).grad) < 1e-4, name


def test_the_loss_and_gradients_are_the_baselines():
    plain = as_baseline(model := new_model())
    loss, expected = prior.prior_loss(model, *inputs()).loss, baseline.noise_loss(plain, *inputs())
    (loss + expected).backward()
    assert relative_error(loss, expected) < 1e-5
    assert_same_gradients(model, plain)


def test_the_samples_are_the_baselines():
    plain = as_baseline(model := new_model())
    _, text, _, noise = inputs()
    torch.manual_seed(2)
    ours = prior.sample_embeddings(model, text, noise, steps=10, guidance=3.0)
    torch.manual_seed(2)
    assert relative_error(ours, baseline.sample(plain, text, noise, 10, 3.0)) < 1e-4


@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_compiles_to_one_graph(checkpointing):
    shared.assert_compiles_to_one_graph(new_model, blocks_of, loss_of, checkpointing=checkpointing)


def test_activation_checkpointing_saves_less_for_the_same_gradients():
    shared.assert_checkpointing_saves_half(new_model, blocks_of, partial(loss_of, count=256))


def test_the_original_model_takes_a_step_at_full_size():
    with torch.device("meta"):
        model = prior.PriorModel(**vars(prior.Config.create(preset="original").model))
        prior.prior_loss(model, *inputs(1024, 512), torch.rand(512) < 0.1).loss.backward()
    assert sum(parameter.grad.numel() for parameter in model.parameters()) == 899_770_624


def test_a_pass_is_counted_for_utilisation():
    weights = sum(p.numel() for p in new_model().parameters() if p.ndim == 2)
    # The input needs no gradient.
    assert shared.metered_flops(new_model(), blocks_of, loss_of) == 6 * (6 * weights - 2 * 12 * 16)


def test_the_network_is_plain_torch():
    image, text, t, _ = inputs()
    assert_plain_torch(new_model(), image, t, text)
