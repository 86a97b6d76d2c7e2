"""Reconstructing images from their tokens, and scoring the result over all ranks."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor

from gencore.demo import judge
from gencore.evaluation import Means
from gencore.pictures import grid, to_uint8
from gencore.processes import World
from vqvae_hpu.data.perceptual import Perceptual
from vqvae_hpu.data.transforms import images_and_masks, to_signed
from vqvae_hpu.method.code_revival import quantizers
from vqvae_hpu.method.vqvae import VQVAE
from vqvae_hpu.scores.psnr_ssim import psnr, ssim


def to_bytes(images: Tensor) -> Tensor:
    return to_uint8((images.float() + 1) / 2)


@torch.no_grad()
def stages(vqvae: VQVAE, batch: dict[str, Any]) -> Tensor:
    """Each original, any mask, and the image after each scale: uint8 (B, N, 3, S, S)."""
    images, masks = images_and_masks(batch)
    given = [images] if masks is None else [images, masks]
    return to_bytes(torch.stack([*given, *vqvae.decode_scales(*vqvae.encode(images, masks))], 1))


def picture(rows: Tensor) -> Image.Image:
    return grid(rows.flatten(0, 1), columns=rows.shape[1])


class Scores:
    """`add` this rank's batches, then call `total` on every rank."""

    def __init__(
        self, vqvae: VQVAE, world: World, perceptual: Perceptual | None, *, is_demo: bool
    ) -> None:
        self._vqvae, self._world, self._perceptual = vqvae, world, perceptual
        self._is_demo, self._means = is_demo, Means()
        self._counts = {
            prefix: torch.zeros(len(vqvae.v_patch_nums), quantizer.vocab_size).double()
            for prefix, quantizer in quantizers(vqvae).items()
        }

    @torch.no_grad()
    def add(self, batch: dict[str, Any]) -> Tensor:
        """Returns the reconstructions, rounded to bytes as they are scored."""
        images, masks = images_and_masks(batch)
        with self._world.autocast():
            tokens = self._vqvae.encode(images, masks)
            decoded = to_bytes(self._vqvae.decode(*tokens))
        each = {"psnr": psnr(decoded, batch["image"]), "ssim": ssim(decoded, batch["image"])}
        if self._perceptual:
            each[self._perceptual.label] = self._perceptual(images, to_signed(decoded))
        if self._is_demo:
            each["oracle_accuracy"] = judge(
                decoded.cpu(), captions=[one for (one,) in batch["captions"]]
            )
        self._means.add(len(images), **each)
        for counts, maps in zip(self._counts.values(), tokens, strict=False):
            for row, codes in zip(counts, maps or (), strict=True):
                row += codes.cpu().flatten().bincount(minlength=len(row))
        return decoded

    def total(self) -> dict[str, Any]:
        scores: dict[str, Any] = self._means.total(self._world)
        for prefix, own in self._counts.items():
            counts = self._world.sum(own)
            entropy = torch.special.entr(counts.sum(0) / counts.sum()).sum()
            scores[f"{prefix}codebook_usage"] = float(counts.any(0).double().mean())
            scores[f"{prefix}codebook_perplexity"] = float(entropy.exp())
            scores[f"{prefix}codebook_usage_by_scale"] = (counts > 0).double().mean(1).tolist()
        return {**scores, "images": scores["sample_count"]}
