"""The VQGAN objective (Esser et al., 2021): reconstruction, perception, codebook and adversary."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

from gencore import UserError
from vqvae_hpu.method.discriminator import DiscriminatorPass, PatchDiscriminator
from vqvae_hpu.method.layers import no_autocast
from vqvae_hpu.method.vqvae import VQVAE, Output

_PENALTIES = {"hinge": lambda logits: F.relu(1 + logits), "vanilla": F.softplus}
_PIXEL_LOSSES = {"l1": F.l1_loss, "l2": F.mse_loss}
# The gradient of a mean over pixels would vanish in float16. A power of two changes no digit.
_GRADIENT_SCALE = 1024


class GeneratorLoss(NamedTuple):
    total: Tensor
    nll: Tensor
    g_loss: Tensor
    d_weight: Tensor
    output: Output
    pixel: Tensor
    perceptual: Tensor


class DiscriminatorLoss(NamedTuple):
    total: Tensor
    logits_real: Tensor
    logits_fake: Tensor


class VQGANObjective(nn.Module):
    """A tokenizer, its discriminator, and their losses. Steps count from 0.

    Before `disc_start` the discriminator is not run, and its terms are 0. `perceptual` gives a
    frozen distance (B,) between two batches of images.
    """

    def __init__(
        self,
        vqvae: VQVAE,
        discriminator: PatchDiscriminator,
        perceptual: Callable[[Tensor, Tensor], Tensor] | None,
        *,
        disc_start: int,
        disc_weight: float,
        disc_factor: float,
        disc_loss: str,
        codebook_weight: float,
        perceptual_weight: float,
        pixel_loss: str,
        pixel_weight: float,
    ) -> None:
        super().__init__()
        if disc_loss not in _PENALTIES or pixel_loss not in _PIXEL_LOSSES:
            raise UserError(
                "`disc_loss` is hinge or vanilla, and `pixel_loss` l1 or l2; "
                f"not {disc_loss!r} and {pixel_loss!r}."
            )
        self.vqvae, self.discriminator, self.perceptual = vqvae, discriminator, perceptual
        self.disc_start, self.disc_weight, self.disc_factor = disc_start, disc_weight, disc_factor
        self.codebook_weight, self.perceptual_weight = codebook_weight, perceptual_weight
        self.disc_loss, self.pixel_loss, self.pixel_weight = disc_loss, pixel_loss, pixel_weight

    def is_adversarial(self, step: int) -> bool:
        return step >= self.disc_start and self.disc_factor != 0

    def generator_loss(
        self, images: Tensor, masks: Tensor | None, step: int, *, net: nn.Module | None = None
    ) -> GeneratorLoss:
        """Gives the discriminator no gradient. `net` is `vqvae` wrapped or compiled, if it is."""
        output: Output = (self.vqvae if net is None else net)(images, masks)
        reals, fakes = reals_and_fakes(images, masks, output)
        codebook = self.codebook_weight * output.vq_loss
        if not self.is_adversarial(step):
            nll, *terms = self._nll(reals, fakes)
            zero = torch.zeros_like(nll)
            return GeneratorLoss(nll + codebook, nll, zero, zero, output, *terms)

        # Each term goes back through its own network once, as far as the reconstruction y. Those
        # two gradients then serve both the adaptive weight and the update.
        y = fakes[0]
        with torch.enable_grad():
            fakes = [y.detach().requires_grad_().clone(), *fakes[1:]]  # FLOP counters refuse leaves
            nll, *terms = self._nll(reals, fakes)
            (logits,) = DiscriminatorPass(self.discriminator)(fakes)
        with no_autocast(y):
            with torch.enable_grad():
                g_loss = -logits.mean()
                nll_grad, g_grad = _gradient(nll, fakes[0]), _gradient(g_loss, fakes[0])
            d_weight = self.disc_weight * _adaptive_weight(nll_grad, g_grad, output.last_features)
            nll, g_loss = _with_gradient(nll, y, nll_grad), _with_gradient(g_loss, y, g_grad)
            total = nll + self.disc_factor * d_weight * g_loss + codebook
        return GeneratorLoss(total, nll, g_loss, d_weight, output, *terms)

    def discriminator_loss(
        self,
        reals: Sequence[Tensor],
        fakes: Sequence[Tensor],
        step: int,
        *,
        net: nn.Module | None = None,
    ) -> DiscriminatorLoss:
        """Each list is [images], or [images, masks] when filtered.

        `net` is a wrapped `DiscriminatorPass`.
        """
        if not self.is_adversarial(step):
            zero = reals[0].new_zeros(())
            return DiscriminatorLoss(zero.clone().requires_grad_(), zero, zero)
        net = DiscriminatorPass(self.discriminator) if net is None else net
        real, fake = net(reals, [batch.detach() for batch in fakes])
        penalty = _PENALTIES[self.disc_loss]
        with no_autocast(real):
            total = self.disc_factor * (penalty(-real).mean() + penalty(fake).mean()) / 2
            return DiscriminatorLoss(total, real.detach().mean(), fake.detach().mean())

    def _nll(self, reals: list[Tensor], fakes: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """The weighted sum, then its pixel and perceptual terms for the log."""
        pairs = list(zip(reals, fakes, strict=True))
        distances = [self.perceptual(x, y) for x, y in pairs] if self.perceptual else []
        with no_autocast(reals[0]):  # Gaudi's would lower `mean`
            pixel = torch.stack([_PIXEL_LOSSES[self.pixel_loss](y, x) for x, y in pairs]).mean()
            perceptual = torch.cat(distances).mean() if distances else torch.zeros_like(pixel)
            nll = self.pixel_weight * pixel + self.perceptual_weight * perceptual
        return nll, pixel.detach(), perceptual.detach()


def reals_and_fakes(
    images: Tensor, masks: Tensor | None, output: Output
) -> tuple[list[Tensor], list[Tensor]]:
    """What the losses compare: the images, and the masks too if they were reconstructed."""
    if masks is None or output.mask_reconstruction is None:
        return [images], [output.reconstruction.float()]
    return [images, masks], [output.reconstruction.float(), output.mask_reconstruction.float()]


def _gradient(loss: Tensor, y: Tensor) -> Tensor:
    return torch.autograd.grad(loss * _GRADIENT_SCALE, y)[0] / _GRADIENT_SCALE


def _adaptive_weight(nll_grad: Tensor, g_grad: Tensor, features: Tensor) -> Tensor:
    """‖∇ nll‖ / ‖∇ g_loss‖ at the weight of the decoder's last convolution.

    That gradient follows from the convolution's input and the gradient at its output. The weight
    itself is not touched, so DDP and FSDP notice nothing.
    """
    grads = torch.cat([nll_grad, g_grad], dim=1)
    shape = (grads.shape[1], features.shape[1], 3, 3)
    of_nll, of_g = conv2d_weight(features.float(), shape, grads, padding=1).chunk(2)
    return (of_nll.norm() / (of_g.norm() + 1e-4)).clamp(0, 1e4)


def _with_gradient(value: Tensor, y: Tensor, grad: Tensor) -> Tensor:
    """`value`, with `grad` as its gradient by y."""
    return value.detach() + ((y - y.detach()) * grad).sum()
