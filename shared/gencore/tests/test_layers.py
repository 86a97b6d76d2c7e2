import copy

import pytest
import torch
from torch import nn

from gencore.layers import is_tuned_for, swap_in_cpu_kernels
from gencore_testing import relative_error

BF16 = torch.bfloat16


@pytest.fixture
def plain():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1), nn.Mish(), nn.GroupNorm(2, 8), nn.Conv2d(8, 4, 3, padding=1)
    )


def test_a_swapped_model_computes_the_same_with_the_same_keys_and_hooks(plain):
    fast, seen, x = copy.deepcopy(plain), [], torch.randn(2, 3, 8, 6)
    fast[1].register_forward_hook(lambda _, inputs, output: seen.append(output))
    fast = copy.deepcopy(swap_in_cpu_kernels(fast))  # as an EMA does
    assert_same_function(fast, plain, x)
    assert seen[0].is_contiguous(memory_format=torch.channels_last)
    assert type(seen[0].grad_fn).__name__ == "_MishBackward"
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), check_stride=True)


def test_half_precision_is_channels_last_too(plain):
    x = torch.randn(2, 3, 8, 6)
    with torch.autocast("cpu", torch.bfloat16):
        expected, actual = plain(x), swap_in_cpu_kernels(plain)(x)
    assert actual.is_contiguous(memory_format=torch.channels_last) and expected.is_contiguous()
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0)


@pytest.mark.parametrize(("tokens", "is_fused"), [(63, False), (513, True)])
def test_attention_in_bfloat16_has_torchs_gradients(tokens, is_fused):
    torch.manual_seed(0)
    layer = nn.Module()
    layer.attend_normed = nn.functional.scaled_dot_product_attention
    parts, wanted = torch.randn(3, 2, 2, tokens, 64), torch.randn(2, 2, tokens, 64)
    results = []
    for one, dtype in ((layer, torch.float64), (swap_in_cpu_kernels(copy.deepcopy(layer)), BF16)):
        qkv = parts.to(dtype).requires_grad_()
        output = one.attend_normed(*qkv)
        results.append([output, *torch.autograd.grad(output, qkv, wanted.to(dtype))[0]])
    assert ("ScaledDotProduct" in type(output.grad_fn).__name__) == is_fused
    for exact, ours in zip(*results, strict=True):
        assert (ours - exact).norm() < 0.01 * exact.norm()


def test_torch_func_works_on_a_swapped_model(plain):
    x = torch.randn(2, 3, 4, 4)
    fast, expected = (
        (torch.func.grad(lambda x, m=m: m(x).square().sum())(x), torch.func.jvp(m, (x,), (x,)))
        for m in (swap_in_cpu_kernels(copy.deepcopy(plain)), plain)
    )
    torch.testing.assert_close(fast, expected)


def test_mish_is_torchs_far_into_both_tails():
    mish = swap_in_cpu_kernels(nn.Mish())
    x = torch.cat([torch.linspace(-60, 60, 4001), torch.tensor([-1e30, 1e30])]).requires_grad_()
    exact = x.detach().double().requires_grad_()
    ours, expected = mish(x), nn.functional.mish(exact)
    (ours.sum() + expected.sum()).backward()
    torch.testing.assert_close(ours, expected.float(), rtol=1e-6, atol=1e-30)
    torch.testing.assert_close(x.grad, exact.grad.float(), rtol=0, atol=5e-6)
    assert torch.equal(mish(x.detach()), ours)


def test_other_types_and_devices_keep_torchs_kernels():
    x = torch.randn(4, 64, 32, 32)
    assert is_tuned_for(x) and not any(map(is_tuned_for, (x.double(), x.to("meta"))))
    with torch.autocast("cpu"):
        assert not is_tuned_for(x)


def assert_same_function(fast, slow, x, *parameters):
    """In value, and in the gradients of `x` and `parameters`."""
    inputs = [tensor.requires_grad_() for tensor in (x, *parameters)]
    actual, expected = fast(x), slow(x)
    grad = torch.randn_like(expected)
    results = [[y, *torch.autograd.grad(y, inputs, grad)] for y in (actual, expected)]
    for pair in zip(*results, strict=True):
        assert relative_error(*pair) < 2e-5
