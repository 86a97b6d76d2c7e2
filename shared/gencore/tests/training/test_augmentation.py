import pytest
import torch

from gencore.training import augment


def test_augmentation_labels_tell_every_change():
    torch.manual_seed(0)
    images = torch.rand(1, 3, 8, 8).expand(2000, -1, -1, -1)
    moved, labels = augment(images)
    is_plain = ~labels[:, 1:].any(1)
    assert is_plain.float().mean() == pytest.approx(0.88**4 * 0.94, abs=0.03)
    expected = torch.where(labels[:, 0, None, None, None] == 1, images.flip(3), images)
    assert torch.equal((moved - expected).abs().amax((1, 2, 3)) < 1e-5, is_plain)


def test_augmentation_stays_in_float32_under_autocast():
    images, results = torch.rand(16, 3, 64, 64), []
    for is_half in (False, True):
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, enabled=is_half):
            results.append(augment(images))
    torch.testing.assert_close(*results, rtol=0, atol=0)
