import pytest
import torch

from gencore.layers import Conv3x3, convolve_doubled, is_tuned_for, winograd
from gencore.testing import assert_same_function


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(1, 3, 4, 4), (3, 5, 8, 12), (3, 2, 48, 40), (2, 2, 80, 64)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_winograds_convolution_is_a_convolution(shape, layout):
    x, conv = (
        torch.randn(shape).to(memory_format=layout),
        torch.nn.Conv2d(shape[1], 7, 3, padding=1),
    )
    parameters = conv.weight, conv.bias
    assert_same_function(lambda x: winograd.Convolution.apply(x, *parameters), conv, x, *parameters)


def test_the_layer_takes_the_fast_way_only_where_it_is_exact_and_pays():
    layer, x = Conv3x3(64, 64), torch.randn(4, 64, 32, 32)
    assert type(layer(x).grad_fn).__name__ == "ConvolutionBackward"
    assert_same_function(layer, super(Conv3x3, layer).forward, x, *layer.parameters())
    assert not any(map(is_tuned_for, (x[:1], x[..., 1:], x[:, :8], x.double(), x.to("meta"))))
    with torch.autocast("cpu"):
        assert not is_tuned_for(x)


def test_convolving_doubled_pixels():
    conv, x = Conv3x3(4, 3), torch.randn(2, 4, 3, 5)
    plain = torch.nn.Sequential(torch.nn.Upsample(scale_factor=2), conv)
    assert_same_function(lambda x: convolve_doubled(conv, x), plain, x, *conv.parameters())
