"""Hooks and `torch.func` work on the networks, as on any torch model."""

import pytest
import torch
from tiny import SHAPE
from torch.func import functional_call, grad, jvp
from torch.nn.attention import SDPBackend, sdpa_kernel

from gencore.testing import relative_error
from vqvae_hpu import VQVAE, PatchDiscriminator


@pytest.fixture(params=["none", "residual", "filtered", "discriminator"])
def network(request):
    """A network in eval mode, and its arguments."""
    torch.manual_seed(0)
    images, masks = torch.rand(2, 2, 3, 16, 16) * 2 - 1
    if request.param == "discriminator":
        return PatchDiscriminator(8, 2).eval(), (images,)
    return VQVAE(**SHAPE, mask_mode=request.param).eval(), (images, masks)


def test_a_hook_on_every_layer_fires(network):
    model, arguments = network
    leaves = {m for m in model.modules() if not list(m.children())}
    layers, called = {m for m in leaves if not isinstance(m, torch.nn.ModuleList)}, set()
    for layer in layers:
        layer.register_forward_hook(lambda layer, *_: called.add(layer))
    model(*arguments)
    assert called == layers


def test_grad_and_jvp_agree_with_backward(network):
    model, arguments = network
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    tangents = {name: torch.randn_like(weight) for name, weight in weights.items()}

    def loss(weights):
        output = functional_call(model, weights, arguments)
        return output[0].square().mean() + output[1].mean()

    loss(dict(model.named_parameters())).backward()
    flat = torch.nn.utils.parameters_to_vector
    expected = flat(parameter.grad for parameter in model.parameters())
    assert relative_error(flat(grad(loss)(weights).values()), expected) < 1e-4
    with sdpa_kernel(SDPBackend.MATH):
        _, derivative = jvp(loss, (weights,), (tangents,))
    assert relative_error(derivative, expected @ flat(tangents.values())) < 1e-3
