"""Counting arithmetic, for the log's model FLOPs utilisation and for the benchmarks."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only
from torch.utils.flop_counter import (
    FlopCounterMode,
    conv_flop_count,
    sdpa_backward_flop_count,
    sdpa_flop_count,
)

from gencore.console import warn

Shape = Sequence[int]


def counting_flops() -> FlopCounterMode:
    """torch's counter, taught the CPU's fused attention. A multiply-add counts 2."""

    def forward(query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> int:
        return sdpa_flop_count(query, key, value)

    def backward(grad: Shape, query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> int:
        return sdpa_backward_flop_count(grad, query, key, value)

    def convolution_backward(grad: Any, x: Any, weight: Any, *settings: Any, **_: Any) -> int:
        # torch counts a grouped convolution's weight gradient as if it had one group.
        transposed, wanted = settings[4], settings[7]
        return sum(wanted[:2]) * conv_flop_count(x, weight, grad, transposed)

    aten = torch.ops.aten
    formulas = {
        aten.convolution_backward: convolution_backward,
        aten._scaled_dot_product_flash_attention_for_cpu: forward,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: backward,
    }
    return FlopCounterMode(display=False, custom_mapping=formulas)


class FlopMeter:
    """A forward pre-hook that counts the arithmetic of each training pass and its backward pass.

    It counts on a twin without storage, once for each shape of input, so training is untouched.
    """

    def __init__(self, model: nn.Module) -> None:
        shapes = {id(t): _on_meta(t) for t in (*model.parameters(), *model.buffers())}
        self._twin, self._flops, self._has_failed = copy.deepcopy(model, shapes), 0, False
        self._known: dict[str, int] = {}

    def __call__(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.is_grad_enabled() or self._has_failed:
            return
        leaves, _layout = tree_flatten((args, kwargs))
        shapes = str([leaf.shape if isinstance(leaf, Tensor) else type(leaf) for leaf in leaves])
        if shapes not in self._known:
            try:
                self._known[shapes] = self._count(*tree_map_only(Tensor, _on_meta, (args, kwargs)))
            except RuntimeError as error:  # such as an operation that needs values
                warn(f"utilisation is not logged: {str(error).splitlines()[0]}")
                self._has_failed = True
                return
        self._flops += self._known[shapes]

    def take(self) -> int:
        flops, self._flops = self._flops, 0
        return 0 if self._has_failed else flops

    def _count(self, args: Any, kwargs: Any) -> int:
        with torch.random.fork_rng(devices=[]), counting_flops() as counter:
            outputs = tree_leaves(self._twin(*args, **kwargs))
            sums = [x.sum() for x in outputs if isinstance(x, Tensor) and x.requires_grad]
            torch.autograd.backward(sums)
        return counter.get_total_flops()


def _on_meta(tensor: Tensor) -> Tensor:
    # Autocast passes over meta tensors, so inputs in half precision would not meet the weights.
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    twin = torch.empty_like(tensor, device="meta", dtype=dtype)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(twin, tensor.requires_grad)
    return twin.requires_grad_(tensor.requires_grad)
