"""Hooks and `torch.func` work on the U-Net, as on any torch model."""

import pytest
import torch
from torch.func import functional_call, grad, jvp
from torch.nn.attention import SDPBackend, sdpa_kernel

import paella
from gencore.layers import swap_in_cpu_kernels
from gencore.testing import relative_error


@pytest.fixture(params=["plain", "with CPU kernels"])
def model(request):
    torch.manual_seed(0)
    model = paella.DenoiseUNet(9, 64, 6, 8, (1, 1, 1), (1, 1, 1), 2, 1, 5)
    for parameter in model.parameters():  # as they start, most layers would hide behind zeros
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model if request.param == "plain" else swap_in_cpu_kernels(model)


def inputs():
    return torch.randint(9, (2, 8, 8)), torch.randn(2, 6), torch.rand(2), torch.randn(2, 3, 5)


def test_a_hook_on_every_layer_fires_in_training_and_in_sampling(model):
    layers, called = {m for m in model.modules() if not list(m.children())}, set()
    for layer in layers:
        layer.register_forward_hook(lambda layer, *_: called.add(layer))
    model(*(arguments := inputs()))
    assert called == layers
    called.clear()
    paella.sample_tokens(model, arguments[1], arguments[3], size=(8, 8), steps=1)
    assert called == layers


def test_grad_and_jvp_agree_with_backward(model):
    arguments, weights = inputs(), {k: v.detach() for k, v in model.named_parameters()}
    tangents = {name: torch.randn_like(weight) for name, weight in weights.items()}

    def loss(weights):
        return functional_call(model, weights, arguments).square().mean()

    expected = torch.autograd.grad(model(*arguments).square().mean(), list(model.parameters()))
    flat = torch.nn.utils.parameters_to_vector
    actual, expected = (
        flat(x.contiguous() for x in each) for each in (grad(loss)(weights).values(), expected)
    )
    assert relative_error(actual, expected) < 1e-4
    with sdpa_kernel(SDPBackend.MATH):
        _, derivative = jvp(loss, (weights,), (tangents,))
    assert relative_error(derivative, expected @ flat(tangents.values())) < 1e-3
