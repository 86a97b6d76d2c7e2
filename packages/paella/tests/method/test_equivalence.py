"""The fast paths compute what the benchmarks' baseline does, and work at full size."""

from functools import partial

import paella_baseline as baseline
import pytest
import torch

import gencore_equivalence as shared
import paella
from gencore.layers import swap_in_cpu_kernels
from gencore_testing import relative_error

SIZES = {"num_labels": 24, "c_hidden": 128, "c_clip": 12, "c_r": 8, "context_dim": 10}
SIZES |= {"down_levels": (1, 2, 1), "up_levels": (1, 1, 1), "num_heads": 2}
LAYERS = paella.DenoiseUNet.layers


def new_model():
    """With every layer switched on: as they start, most would hide behind zeros."""
    torch.manual_seed(0)
    model = paella.DenoiseUNet(**SIZES)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def as_baseline(model):
    plain = baseline.UNet(**SIZES)
    plain.load_state_dict(model.state_dict())
    return plain


def inputs(grid=8, widths=(12, 10), length=5):
    """tokens, pooled and sequence."""
    torch.manual_seed(1)
    tokens = torch.randint(24, (2, grid, grid))
    return tokens, torch.randn(2, widths[0]), torch.randn(2, length, widths[1])


def loss_of(net, tokens, *text, drop=None):
    """It draws in the baseline's order."""
    r, noise = torch.rand(len(tokens)), torch.randint_like(tokens, 24)
    return paella.denoising_loss(net, tokens, *text, r, torch.rand(tokens.shape), noise, drop).loss


def step_loss(net, grid=8):
    return loss_of(net, *inputs(grid), drop=torch.tensor([True, False]))


def assert_same_gradients(model, expected):
    for name, parameter in model.named_parameters():
        assert relative_error(parameter.grad, expected.get_parameter(name).grad) < 1e-3, name


@pytest.mark.parametrize("cpu_kernels", [False, True])
def test_the_loss_and_gradients_are_the_baselines(cpu_kernels):
    plain = as_baseline(model := new_model())
    if cpu_kernels:
        swap_in_cpu_kernels(model)
    loss, (expected, _) = loss_of(model, *inputs()), baseline.loss_and_logits(plain, *inputs())
    (loss + expected).backward()
    assert relative_error(loss, expected) < 1e-5
    assert_same_gradients(model, plain)


def test_the_samples_are_the_baselines():
    plain = as_baseline(model := new_model())
    options = {"size": (8, 8), "steps": 4, "guidance": 1.5}
    ours = paella.sample_tokens(model, *inputs()[1:], guidance_mode="three_way", **options)
    assert torch.equal(ours, baseline.sample(plain, *inputs()[1:], **options))


def test_the_sampler_projects_each_caption_once():
    model, calls = new_model(), []
    for name, layer in model.named_modules():
        if name.endswith(("attn2.to_k", "attn2.to_v")):
            layer.register_forward_hook(lambda layer, *_: calls.append(layer))
    paella.sample_tokens(model, *inputs()[1:], size=(8, 8), steps=3, guidance=2.0)
    assert len(calls) == len(set(calls)) == 4


@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_compiles_to_one_graph(checkpointing):
    shared.assert_compiles_to_one_graph(new_model, LAYERS, step_loss, checkpointing=checkpointing)


def test_activation_checkpointing_saves_less_for_the_same_gradients():
    shared.assert_checkpointing_saves_half(new_model, LAYERS, partial(step_loss, grid=32))


def test_the_original_model_takes_a_step_at_full_size():
    config = paella.Config.create(preset="original")
    with torch.device("meta"):
        model = paella.DenoiseUNet(config.num_codebook_vectors, **vars(config.unet))
        loss_of(model, *inputs(32, (2048, 2048), 77), drop=torch.rand(2) < 0.1).backward()
    assert sum(parameter.grad.numel() for parameter in model.parameters()) == 1_254_144_904


def test_a_pass_is_counted_for_utilisation():
    shared.assert_meters_a_real_pass(new_model, LAYERS, step_loss)
