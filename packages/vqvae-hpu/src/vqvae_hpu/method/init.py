"""Initial weights with which a short run gets far. The original keeps PyTorch's."""

import torch
from torch import nn

from vqvae_hpu.method.layers import Attention, Block, Downsample, Upsample
from vqvae_hpu.method.quantizer import Phi
from vqvae_hpu.method.vqvae import VQVAE


@torch.no_grad()
def initialise(vqvae: VQVAE, code_std: float, *, identity: bool) -> None:
    """With `identity`, the network starts as little more than a change of resolution."""
    for module in vqvae.modules():
        if isinstance(module, nn.Embedding) and module.weight.requires_grad:  # not FSQ's grid
            module.weight.mul_(code_std)
    if not identity:
        return
    for module in vqvae.children():  # the convolutions around the quantizer
        if isinstance(module, nn.Conv2d):
            as_identity(module)
    for module in vqvae.modules():
        if isinstance(module, Block):
            _zeroed(module.conv2)
        elif isinstance(module, Attention):
            _zeroed(module.proj_out)
        elif isinstance(module, Phi):
            as_identity(module)
        elif isinstance(module, Upsample):
            as_identity(module.conv)
        elif isinstance(module, Downsample):  # the mean of each 2 × 2 square
            _zeroed(module.conv).weight.diagonal()[:2, :2] = 0.25


def as_identity(conv: nn.Conv2d) -> nn.Conv2d:
    nn.init.dirac_(_zeroed(conv).weight)
    return conv


def _zeroed(conv: nn.Conv2d) -> nn.Conv2d:
    for parameter in conv.parameters():
        nn.init.zeros_(parameter)
    return conv
