"""`VQGAN`, built from the arguments of the original's model and loss."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from gencore.evaluation import Perceptual
from vqvae_hpu.method.discriminator import PatchDiscriminator
from vqvae_hpu.method.objective import VQGANObjective
from vqvae_hpu.method.vqvae import VQVAE

_WAYS_OUT = (
    "Or use a timm backbone (--perceptual-net timm/resnet18.a1_in1k), or --perceptual-weight 0."
)


class VQGAN(VQGANObjective):
    """The objective with new networks: `vqvae` holds the arguments of `VQVAE`."""

    perceptual: Perceptual | None

    def __init__(
        self,
        vqvae: Mapping[str, Any],
        disc_start: int = 20000,
        disc_weight: float = 0.8,
        disc_factor: float = 1.0,
        codebook_weight: float = 1.0,
        perceptual_weight: float = 1.0,
        disc_ndf: int = 64,
        disc_num_layers: int = 3,
        disc_loss: str = "hinge",
        *,
        perceptual_net: str | nn.Module = "vgg",
        pixel_loss: str = "l1",
        pixel_weight: float = 1.0,
    ) -> None:
        perceptual = Perceptual(perceptual_net, _WAYS_OUT) if perceptual_weight else None
        super().__init__(
            VQVAE(**vqvae),
            PatchDiscriminator(disc_ndf, disc_num_layers),
            perceptual,
            disc_start=disc_start,
            disc_weight=disc_weight,
            disc_factor=disc_factor,
            disc_loss=disc_loss,
            codebook_weight=codebook_weight,
            perceptual_weight=perceptual_weight,
            pixel_loss=pixel_loss,
            pixel_weight=pixel_weight,
        )
