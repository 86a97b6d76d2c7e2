import pytest
import torch
from scipy import ndimage

from gencore import UserError
from gencore.evaluation import psnr, ssim


def test_psnr_and_ssim():
    torch.manual_seed(0)
    x = torch.rand(2, 3, 24, 20) * 0.8
    y = (x + torch.tensor([0.02, 0.2]).view(2, 1, 1, 1) * torch.randn_like(x)).clamp(0, 1)
    assert psnr(x + 0.1, x).tolist() == pytest.approx([20, 20], rel=1e-5)
    levels = (255 * x[:1]).byte()
    assert psnr(levels, levels / 255).tolist() == [100]

    def mean(values):
        return ndimage.gaussian_filter(values, 1.5, radius=5, axes=(2, 3))[..., 5:-5, 5:-5]

    a, b = x.double().numpy(), y.double().numpy()
    brightness = (2 * mean(a) * mean(b) + 1e-4) / (mean(a) ** 2 + mean(b) ** 2 + 1e-4)
    spread = mean(a * a) - mean(a) ** 2 + mean(b * b) - mean(b) ** 2
    structure = (2 * (mean(a * b) - mean(a) * mean(b)) + 9e-4) / (spread + 9e-4)
    assert ssim(x, y).tolist() == pytest.approx((brightness * structure).mean((1, 2, 3)), rel=1e-4)
    assert ssim(x[:, :1, :8, :8], x[:, :1, :8, :8]).tolist() == pytest.approx([1, 1], rel=1e-4)
    with pytest.raises(UserError, match="one shape"):
        psnr(x, y[:1])
