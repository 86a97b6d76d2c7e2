"""Hooks and `torch.func` work on the networks, as on any torch model."""

import pytest
import torch
from tiny import SHAPE

from gencore_testing import assert_plain_torch
from vqvae_hpu import VQVAE, PatchDiscriminator


@pytest.fixture
def pair():
    torch.manual_seed(0)
    return torch.rand(2, 2, 3, 16, 16) * 2 - 1


@pytest.mark.parametrize("mode", ["none", "residual", "filtered"])
def test_the_tokenizer(mode, pair):
    model = VQVAE(**SHAPE, mask_mode=mode).eval()
    assert_plain_torch(model, *pair, output=lambda y: y.reconstruction + y.vq_loss)


def test_the_discriminator(pair):
    assert_plain_torch(PatchDiscriminator(8, 2).eval(), pair[0])
