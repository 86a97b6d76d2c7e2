import copy

import pytest
import torch
from torch import nn

from gencore.layers import swap_in_cpu_kernels, swap_in_winograd


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 6, 9), (1, 50, 47), (40, 8, 8)])
def test_it_computes_torchs_convolution(shape):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Conv2d(128, 130, 3, padding=1), nn.Conv2d(130, 128, 3, 2, 1))
    fast = swap_in_winograd(copy.deepcopy(plain).requires_grad_(False))
    assert [type(layer) is nn.Conv2d for layer in fast] == [False, True]
    x = torch.randn(shape[0], 128, *shape[1:])
    torch.testing.assert_close(fast(x), plain(x), atol=2e-5, rtol=0)
    assert fast.state_dict().keys() == plain.state_dict().keys()


def test_in_bfloat16_it_is_torchs_convolution_and_keeps_its_float32_weights():
    torch.manual_seed(0)
    plain = nn.Conv2d(128, 130, 3, padding=1).requires_grad_(False)
    fast = swap_in_winograd(copy.deepcopy(plain))
    x = torch.randn(2, 128, 6, 9).contiguous(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(fast(x), plain(x), atol=0, rtol=0)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("shape", [(8, 8, 8), (9, 7, 9), (16, 6, 11), (2, 16, 16)])
def test_training_on_small_grids_has_torchs_gradients(shape):
    torch.manual_seed(0)
    plain = nn.Conv2d(64, 72, 3, padding=1)
    x = torch.randn(shape[0], 64, *shape[1:], requires_grad=True)
    wanted = torch.randn(shape[0], 72, *shape[1:])
    results = []
    for layer in (plain, swap_in_cpu_kernels(copy.deepcopy(plain))):
        with torch.profiler.profile() as profile:
            output = layer(x)
        convolves = any(event.name == "aten::convolution" for event in profile.events())
        assert convolves == (layer is plain)
        results.append([output, *torch.autograd.grad(output, [x, *layer.parameters()], wanted)])
    for theirs, ours in zip(*results, strict=True):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()
