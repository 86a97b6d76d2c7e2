"""Between pixels in [0, 1] and the values that the model works on."""

from torch import Tensor

from seqaware_ddpm.method.checks import check_transform

_MARGIN = 1e-6  # keeps the logit of black and white finite


def data_transform(
    x: Tensor,
    *,
    rescaled: bool = True,
    logit_transform: bool = False,
    uniform_noise: Tensor | None = None,
    gaussian_noise: Tensor | None = None,
) -> Tensor:
    """Dequantize with the noise that is given, then go to [−1, 1] or to logits."""
    check_transform(rescaled, logit_transform)
    if uniform_noise is not None:
        x = (255 * x + uniform_noise) / 256
    if gaussian_noise is not None:
        x = x + 0.01 * gaussian_noise
    if logit_transform:
        x = _MARGIN + (1 - 2 * _MARGIN) * x
        return x.log() - (-x).log1p()
    return 2 * x - 1 if rescaled else x


def inverse_data_transform(
    x: Tensor, *, rescaled: bool = True, logit_transform: bool = False
) -> Tensor:
    """Back to pixels, clamped to [0, 1]."""
    check_transform(rescaled, logit_transform)
    if logit_transform:
        return x.sigmoid()
    return ((x + 1) / 2 if rescaled else x).clamp(0, 1)
