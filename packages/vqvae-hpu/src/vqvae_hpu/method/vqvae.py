"""The tokenizer: VAR's VQ-VAE, and ControlVAR's two forms with masks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gencore import UserError
from vqvae_hpu.method.fsq import ScalarQuantizer
from vqvae_hpu.method.gaussian import GaussianBottleneck
from vqvae_hpu.method.layers import GROUPS, Decoder, Encoder, conv3x3, lighten
from vqvae_hpu.method.quantizer import MultiScaleQuantizer, Quantized
from vqvae_hpu.method.scales import PUBLISHED


class Output(NamedTuple):
    reconstruction: Tensor
    vq_loss: Tensor
    mask_reconstruction: Tensor | None
    last_features: Tensor
    """The input of the decoder's last convolution, without gradient."""


class Tokens(NamedTuple):
    image: list[Tensor]
    mask: list[Tensor] | None


class VQVAE(nn.Module):
    """Images and masks are (B, 3, S, S) in [-1, 1], with S = `image_size`.

    `mask_mode` none has one codebook. In residual, a second one codes the mask, and the image's
    tokens code the rest. In filtered, masks teach the second one, which then codes the image first.
    `levels` makes the codebook FSQ's grid, and `continuous` replaces it by a KL bottleneck.
    """

    def __init__(
        self,
        ch: int = 160,
        ch_mult: Sequence[int] = (1, 1, 2, 2, 4),
        num_res_blocks: int = 2,
        mask_mode: str = "none",
        vocab_size: int = 4096,
        z_channels: int = 32,
        v_patch_nums: Sequence[int] = PUBLISHED,
        beta: float = 0.25,
        using_znorm: bool = False,
        quant_resi: float = 0.5,
        share_quant_resi: int = 4,
        entropy_weight: float = 0.0,
        quant_conv_ks: int = 3,
        norm_groups: int = GROUPS,
        light: bool = False,
        levels: Sequence[int] = (),
        continuous: bool = False,
    ) -> None:
        super().__init__()
        if mask_mode not in ("none", "residual", "filtered"):
            raise UserError(f"`mask_mode` must be none, residual or filtered, not {mask_mode!r}.")
        if ch % norm_groups:
            raise UserError(f"`ch` must be a multiple of {norm_groups}, not {ch}.")
        encoded = 2 * z_channels if continuous else z_channels
        self.encoder = Encoder(ch, ch_mult, num_res_blocks, encoded, norm_groups)
        self.decoder = Decoder(ch, ch_mult, num_res_blocks, z_channels, norm_groups)
        if light:
            lighten(self.encoder, self.decoder)
        self.quant_conv, self.post_quant_conv = (
            nn.Conv2d(width, width, quant_conv_ks, padding=quant_conv_ks // 2)
            for width in (encoded, z_channels)
        )

        def bottleneck() -> Any:
            if continuous:
                return GaussianBottleneck()
            if levels:
                return ScalarQuantizer(levels, v_patch_nums, quant_resi, share_quant_resi)
            options = beta, using_znorm, quant_resi, share_quant_resi, entropy_weight
            return MultiScaleQuantizer(vocab_size, z_channels, v_patch_nums, *options)

        self.quantize = bottleneck()
        if mask_mode != "none":
            self.mask_quantize = bottleneck()
        if mask_mode == "filtered":
            self.filter = conv3x3(z_channels, z_channels)
        self.mask_mode, self.v_patch_nums = mask_mode, tuple(v_patch_nums)
        self.image_size = v_patch_nums[-1] * 2 ** (len(ch_mult) - 1)

    def forward(self, images: Tensor, masks: Tensor | None = None) -> Output:
        """The reconstruction is not clamped."""
        self._check(images, masks)
        lesson = mask_reconstruction = None
        if self.mask_mode == "filtered" and masks is not None:
            with torch.no_grad():
                mask_latent = self._latent(masks)
            lesson = self.mask_quantize(mask_latent.detach())  # jvp looks through no_grad
        coded, base = self._quantized(images, masks)
        features = self._features(coded.quantized, base.quantized if base else None)
        reconstruction, loss = self.decoder.conv_out(features), coded.loss
        if self.mask_mode == "residual" and base:
            loss = loss + base.loss
        if lesson:
            loss = (loss + lesson.loss) / 2
            with torch.no_grad():
                mask_reconstruction = self.decoder.conv_out(self._features(0, lesson.quantized))
        return Output(reconstruction, loss, mask_reconstruction, features.detach())

    @torch.no_grad()
    def encode(self, images: Tensor, masks: Tensor | None = None) -> Tokens:
        """Each set of tokens is a list, coarse to fine, of int64 (B, p²)."""
        self._check(images, masks)
        coded, base = self._quantized(images, masks, count=False)
        return Tokens(coded.tokens, base.tokens if base else None)

    def decode(
        self, tokens: Sequence[Tensor], mask_tokens: Sequence[Tensor] | None = None
    ) -> Tensor:
        return self._picture(self.quantize.embed(tokens), self._base(mask_tokens))

    def decode_scales(
        self, tokens: Sequence[Tensor], mask_tokens: Sequence[Tensor] | None = None
    ) -> list[Tensor]:
        """The images after each scale of `tokens`; any mask tokens count in full."""
        base = self._base(mask_tokens)
        return [self._picture(latent, base) for latent in self.quantize.embed_scales(tokens)]

    def _latent(self, images: Tensor) -> Tensor:
        return self.quant_conv(self.encoder(images))

    def _quantized(
        self, images: Tensor, masks: Tensor | None, *, count: bool = True
    ) -> tuple[Quantized, Quantized | None]:
        """The results of `quantize` and `mask_quantize`."""
        if self.mask_mode == "none":
            return self.quantize(self._latent(images), count=count), None
        if self.mask_mode == "filtered":
            latent = self._latent(images)
            base = self.mask_quantize(latent, count=count)
            return self.quantize(self.filter(latent - base.quantized), count=count), base
        assert masks is not None
        latent, mask_latent = self._latent(torch.cat([images, masks])).chunk(2)
        base = self.mask_quantize(mask_latent, count=count)
        return self.quantize(latent - base.quantized, count=count), base

    def _features(self, latent: Tensor | int, base: Tensor | None) -> Tensor:
        if base is not None:
            latent = latent + (self.filter(base) if self.mask_mode == "filtered" else base)
        return self.decoder.features(self.post_quant_conv(latent))

    def _picture(self, latent: Tensor, base: Tensor | None) -> Tensor:
        dtype = self.post_quant_conv.weight.dtype
        features = self._features(latent.to(dtype), None if base is None else base.to(dtype))
        return self.decoder.conv_out(features).clamp(-1, 1)

    def _base(self, mask_tokens: Sequence[Tensor] | None) -> Tensor | None:
        if (mask_tokens is None) != (self.mask_mode == "none"):
            raise UserError(
                f"A model with mask_mode {self.mask_mode} decodes "
                f"{'with' if mask_tokens is None else 'without'} mask tokens. "
                "Pass both results of `encode`: `decode(*tokens)`."
            )
        return None if mask_tokens is None else self.mask_quantize.embed(mask_tokens)

    def _check(self, images: Tensor, masks: Tensor | None) -> None:
        size = self.image_size
        if images.shape[1:] != (3, size, size) or not images.is_floating_point():
            raise UserError(
                f"With the scales {list(self.v_patch_nums)} the model takes floats in [-1, 1] of "
                f"shape (B, 3, {size}, {size}), not {images.dtype} of {tuple(images.shape)}. "
                "Convert the images, or load the model with other scales."
            )
        if masks is None and self.mask_mode == "residual":
            raise UserError("A model with mask_mode residual needs a mask for each image.")
        if masks is not None and masks.shape != images.shape:
            raise UserError(
                f"Masks need their images' shape, {tuple(images.shape)}, not {tuple(masks.shape)}."
            )
