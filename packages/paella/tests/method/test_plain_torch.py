"""Hooks and `torch.func` work on the U-Net, as on any torch model."""

import pytest
import torch

import paella
from gencore.layers import swap_in_cpu_kernels
from gencore_testing import assert_plain_torch


@pytest.fixture(params=["plain", "with CPU kernels"])
def model(request):
    torch.manual_seed(0)
    model = paella.DenoiseUNet(9, 64, 6, 8, (1, 1, 1), (1, 1, 1), 2, 1, 5)
    return model if request.param == "plain" else swap_in_cpu_kernels(model)


def inputs():
    return torch.randint(9, (2, 8, 8)), torch.randn(2, 6), torch.rand(2), torch.randn(2, 3, 5)


def test_hooks_grad_and_jvp_work(model):
    assert_plain_torch(model, *inputs())


def test_a_hook_on_every_layer_fires_in_sampling(model):
    layers = {layer for layer in model.modules() if not list(layer.children())}
    for layer in layers:
        layer.register_forward_hook(lambda layer, *_: layers.discard(layer))
    _, pooled, _, sequence = inputs()
    paella.sample_tokens(model, pooled, sequence, size=(8, 8), steps=1)
    assert not layers
