import copy

import pytest
import torch
from torch import nn

from gencore.layers import swap_in_winograd


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 6, 9), (1, 50, 47), (40, 8, 8)])
def test_it_computes_torchs_convolution(shape):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Conv2d(128, 130, 3, padding=1), nn.Conv2d(130, 128, 3, 2, 1))
    fast = swap_in_winograd(copy.deepcopy(plain).requires_grad_(False))
    assert [type(layer) is nn.Conv2d for layer in fast] == [False, True]
    x = torch.randn(shape[0], 128, *shape[1:])
    torch.testing.assert_close(fast(x), plain(x), atol=2e-5, rtol=0)
    assert fast.state_dict().keys() == plain.state_dict().keys()
