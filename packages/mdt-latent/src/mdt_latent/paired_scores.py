"""How close each sample is to the real picture of its condition."""

import torch
from torch import Tensor

from gencore.evaluation import Perceptual
from gencore.pictures import with_channels

_WINDOW, _MOST_DECIBELS = 11, 100.0


def paired_scores(
    images: Tensor, targets: Tensor, perceptual: Perceptual | None
) -> dict[str, Tensor]:
    """Of uint8 (B, C, H, W): scikit-image's PSNR, its SSIM as in Wang et al. (2004), and LPIPS."""
    from skimage.metrics import peak_signal_noise_ratio, structural_similarity

    images, targets = (with_channels(one.cpu(), 3) for one in (images, targets))
    window = min(_WINDOW, (min(images.shape[2:]) - 1) // 2 * 2 + 1)
    ssim = {"win_size": window, "gaussian_weights": True, "use_sample_covariance": False}
    pairs = list(zip(targets.numpy(), images.numpy(), strict=True))
    decibels = [
        _MOST_DECIBELS if (x == y).all() else peak_signal_noise_ratio(x, y) for x, y in pairs
    ]
    scores = {
        "psnr": torch.tensor(decibels),
        "ssim": torch.tensor(
            [structural_similarity(*pair, channel_axis=0, **ssim) for pair in pairs]
        ),
    }
    if perceptual:
        with torch.no_grad():
            scores[perceptual.label] = perceptual(images / 127.5 - 1, targets / 127.5 - 1)
    return scores
