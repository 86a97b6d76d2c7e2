"""The light encoder and decoder of the preset `modern`, which are linear above the token grid.

They are VQGAN's without attention, and without the blocks of the finer levels, where most of the
time goes. Zero weights make those parts identities, so the full network can stand for the light.
"""

from torch import Tensor, nn

from vqvae_hpu.method.layers import Decoder, Encoder


class Shortcut(nn.Module):
    """What is left of a block: its change of width, if it has one."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.nin_shortcut = block.get_submodule("nin_shortcut")

    def forward(self, x: Tensor) -> Tensor:
        return self.nin_shortcut(x)


def lighten(encoder: Encoder, decoder: Decoder) -> None:
    for half, levels in ((encoder, encoder.down), (decoder, decoder.up)):
        half.mid.set_submodule("attn_1", nn.Identity())
        levels[-1].attn = nn.ModuleList()
        for level in levels[:-1]:
            level.block = nn.ModuleList(map(Shortcut, level.get_submodule("block").children()))
