"""The denoiser and loss of EDM (Karras et al., 2022), with MaskDiT's reconstruction term."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gencore import UserError
from mdt_latent.method.layers import drop_condition
from mdt_latent.method.token_dropping import TokenDropping, to_patches

SD_SCALE = 0.18215


class Loss(NamedTuple):
    """Each is (B,)."""

    total: Tensor
    denoising: Tensor
    reconstruction: Tensor


def sample_latents(moments: Tensor, noise: Tensor, scale: float = SD_SCALE) -> Tensor:
    """A scaled draw (B, C, H, W) from moments (B, 2C, H, W): the mean, then the log-variance."""
    mean, log_variance = moments.chunk(2, dim=1)
    return scale * (mean + (0.5 * log_variance.clamp(-30, 20)).exp() * noise)


def training_sigmas(normal: Tensor, p_mean: float = -1.2, p_std: float = 1.2) -> Tensor:
    """Log-normal noise levels from standard normal draws."""
    return (p_mean + p_std * normal).exp()


def denoise(
    model: nn.Module,
    x: Tensor,
    sigma: Tensor,
    labels: Tensor | None,
    *,
    cfg_scale: float | None = None,
    sigma_data: float = 0.5,
    keep: Tensor | None = None,
    route_keep: Sequence[Tensor] | None = None,
    negative: Tensor | None = None,
) -> Tensor:
    """The estimate of the clean latents. A `cfg_scale` of None or 1 is unguided.

    Guidance steers away from the `negative` labels, or else from no condition.
    """
    if getattr(model, "predicts_velocity", False):
        raise UserError(
            "This is EDM's denoiser, and a ConvDiT, the network of the preset modern, is trained "
            "by flow matching. Use the `generate` of `load`, or `method.flow.guided_denoise`."
        )
    sigma = sigma.to(x.dtype).reshape(-1, 1, 1, 1).expand(x.shape[0], 1, 1, 1)
    variance = sigma**2 + sigma_data**2
    scaled, t = x * variance.rsqrt(), sigma.log().flatten() / 4
    if cfg_scale in (None, 0, 1) or labels is None:
        output = model(scaled, t, negative if cfg_scale == 0 else labels, keep, route_keep)
    else:
        if negative is None:
            negative = drop_condition(labels, torch.ones_like(t).bool(), _bare(model).num_classes)
        with_class, without = (
            model(
                _twice(scaled),
                _twice(t),
                torch.cat([labels, negative]),
                None if keep is None else _twice(keep),
                None if route_keep is None else [_twice(kept) for kept in route_keep],
            )
            .to(x.dtype)
            .unflatten(0, (2, x.shape[0]))
        )
        output = without + cfg_scale * (with_class - without)
    return sigma_data**2 / variance * x + sigma * sigma_data * variance.rsqrt() * output


def edm_loss(
    model: nn.Module,
    latents: Tensor,
    labels: Tensor | None,
    *,
    sigma: Tensor,
    noise: Tensor,
    drop: Tensor | None = None,
    keep: Tensor | None = None,
    route_keep: Sequence[Tensor] | None = None,
    mae_loss_coef: float = 0.1,
    sigma_data: float = 0.5,
) -> Loss:
    """Samples where `drop` is true lose their condition. With `keep`, the loss is MaskDiT's."""
    if labels is not None and drop is not None:
        labels = drop_condition(labels, drop, _bare(model).num_classes)
    noisy = latents + sigma.view(-1, 1, 1, 1) * noise
    denoised = denoise(
        model, noisy, sigma, labels, sigma_data=sigma_data, keep=keep, route_keep=route_keep
    )
    weight = (sigma**2 + sigma_data**2) / (sigma * sigma_data) ** 2
    errors = (denoised - latents).square()
    if keep is None:
        denoising = weight * errors.mean((1, 2, 3))
        return Loss(denoising, denoising, torch.zeros_like(denoising))

    patch_size = _bare(model).patch_size
    denoising = weight * to_patches(errors, patch_size).mean(2).gather(1, keep).mean(1)
    # MaskDiT's target is the noisy input, normalised patch by patch.
    target = to_patches(noisy, patch_size)
    variance, mean = torch.var_mean(target, dim=2, keepdim=True)
    target = (target - mean) / (variance + 1e-6).sqrt()
    misses = (to_patches(denoised, patch_size) - target).square().mean(2)  # (B, L)
    reconstruction = misses.scatter(1, keep, 0.0).sum(1) / max(misses.shape[1] - keep.shape[1], 1)
    return Loss(denoising + mae_loss_coef * reconstruction, denoising, reconstruction)


@dataclass(frozen=True)
class EDMObjective:
    """Draws noise levels, noise and the tokens to keep, and returns the loss with its terms."""

    dropping: TokenDropping
    p_mean: float = -1.2
    p_std: float = 1.2
    class_drop_prob: float = 0.1
    sigma_data: float = 0.5
    mae_loss_coef: float = 0.1

    def __call__(
        self, model: nn.Module, latents: Tensor, labels: Tensor | None
    ) -> dict[str, Tensor]:
        normal = torch.randn(len(latents), device=latents.device)
        losses = edm_loss(
            model,
            latents,
            labels,
            sigma=training_sigmas(normal, self.p_mean, self.p_std),
            noise=torch.randn_like(latents),
            drop=torch.rand_like(normal) < self.class_drop_prob,
            mae_loss_coef=self.mae_loss_coef,
            sigma_data=self.sigma_data,
            **self.dropping.draw(len(latents), latents.device),
        )
        loss, denoising, reconstruction = (term.mean() for term in losses)
        if not self.dropping.mask_ratio:
            return {"loss": loss}
        return {"loss": loss, "denoising": denoising, "reconstruction": reconstruction}

    def __str__(self) -> str:
        return str(self.dropping)


def _bare(model: nn.Module) -> Any:
    return getattr(model, "module", model)  # DDP hides the model's attributes


def _twice(rows: Tensor) -> Tensor:
    return torch.cat([rows, rows])
