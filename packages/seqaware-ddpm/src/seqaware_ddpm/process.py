"""The diffusion process that a model's settings describe, apart from its network."""

import torch
from torch import Tensor

from seqaware_ddpm.config import DDPMConfig
from seqaware_ddpm.method.noise_schedule import alpha_bars, beta_schedule
from seqaware_ddpm.method.objective import NoisePredictor
from seqaware_ddpm.method.pixels import data_transform, inverse_data_transform


class Process:
    """The noise schedule and the transform of pixels. `betas` stays on the CPU."""

    def __init__(self, design: DDPMConfig) -> None:
        self.design, diffusion = design, design.diffusion
        self._transform = {k: getattr(design.pixels, k) for k in ("rescaled", "logit_transform")}
        if diffusion.trained_betas is not None:
            self.betas = torch.tensor(diffusion.trained_betas, dtype=torch.float32, device="cpu")
        else:
            self.betas = beta_schedule(
                diffusion.beta_schedule,
                beta_start=diffusion.beta_start,
                beta_end=diffusion.beta_end,
                num_timesteps=diffusion.num_diffusion_timesteps,
            )

    def noise_predictor(self, net: NoisePredictor, device: torch.device) -> NoisePredictor:
        """The noise that follows from the output of `net`, a UNet or a wrapper around one."""
        kind = self.design.diffusion.prediction_type
        if kind == "epsilon":
            return net
        alphas_cumprod = alpha_bars(self.betas).to(device)

        def predict(x: Tensor, t: Tensor, **labels: Tensor) -> Tensor:
            alpha_bar, output = alphas_cumprod[t][:, None, None, None], net(x, t, **labels)
            if kind == "sample":
                return (x - alpha_bar.sqrt() * output) / (1 - alpha_bar).sqrt()
            return alpha_bar.sqrt() * output + (1 - alpha_bar).sqrt() * x

        return predict

    def from_bytes(self, images: Tensor) -> Tensor:
        """uint8 training images as x0. Dequantization draws from the global generator."""
        x, pixels = images / 255, self.design.pixels
        return self.from_unit(
            x,
            uniform_noise=torch.rand_like(x) if pixels.uniform_dequantization else None,
            gaussian_noise=torch.randn_like(x) if pixels.gaussian_dequantization else None,
        )

    def from_unit(self, images: Tensor, **noise: Tensor | None) -> Tensor:
        """Images in [0, 1] as x0."""
        return data_transform(images, **self._transform, **noise)  # type: ignore[arg-type]

    def to_unit(self, x0: Tensor) -> Tensor:
        return inverse_data_transform(x0, **self._transform)
