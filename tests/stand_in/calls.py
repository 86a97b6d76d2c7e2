"""Above autograd: what Python sees of a tensor's device, and how tensors get there."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stand_in.tags import (
    is_ours,
    is_pinned,
    note_copy,
    note_sync,
    on_device,
    pin,
    setting,
    state,
    tag,
    tensors_in,
)

HostGenerator = torch.Generator


class DeviceGenerator(HostGenerator):
    device = property(lambda _: state.device)


class _EitherGenerator(type):
    def __instancecheck__(cls, value):
        return isinstance(value, HostGenerator)

    def __call__(cls, device="cpu"):
        return DeviceGenerator() if is_ours(device) else HostGenerator(device)


class Generator(metaclass=_EitherGenerator):
    """Takes the place of `torch.Generator`."""


class Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, to_device, dtype, non_blocking=False, layout=torch.preserve_format):
        ctx.way_back = not to_device, x.dtype
        note_copy(x, non_blocking, to_device=to_device)
        with torch._C._DisableTorchDispatch():
            moved = x.detach().to(dtype, copy=True, memory_format=layout)
        return tag(moved) if to_device else moved

    @staticmethod
    def backward(ctx, grad):
        with torch._C.DisableTorchFunction():
            return Move.apply(grad, *ctx.way_back), None, None, None, None


class Calls(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if isinstance(func, torch._ops.OpOverload) or name == "_parse_to":
            return func(*args, **kwargs)
        if name == "__get__":
            attribute = getattr(func.__self__, "__name__", "")
            if attribute in ("device", "is_cpu", "is_cuda", "is_mps") and on_device(args[0]):
                return state.device if attribute == "device" else attribute == f"is_{state.kind}"
            return func(*args)
        if name in ("to", "cpu", "cuda", "type_as") and not args[0].is_meta:
            return _move(name, args, kwargs)
        if name == "is_pinned":
            return is_pinned(args[0])
        if name == "record_stream":
            return None
        is_here = any(map(on_device, tensors_in((args, kwargs))))
        if is_here and name in ("numpy", "__array__", "tolist"):
            if name != "tolist" and not kwargs.get("force"):
                raise TypeError(f"a tensor on {state.device} cannot become a NumPy array")
            note_sync(name)
        if is_here and name == "__deepcopy__":
            with setting(ambient=True, unchecked=True):
                return tag(func(*args, **kwargs))
        if is_here and name in ("__getitem__", "__setitem__"):  # lists become host indices
            return func(*args, **kwargs)
        return _call(func, name, args, kwargs, is_here)


def _call(func, name, args, kwargs, is_here):
    """Any other function. Its result lands on the device that was asked for, or its inputs'."""
    asked, pinned = kwargs.get("device"), kwargs.pop("pin_memory", False)
    if asked is not None and torch.device(asked).type == "meta":
        return func(*args, **kwargs)
    to_device = is_here if asked is None else is_ours(asked)
    if asked is not None and to_device:
        kwargs["device"] = torch.device("cpu")
    generator = kwargs.get("generator")
    if generator is not None and isinstance(generator, DeviceGenerator) != to_device:
        raise RuntimeError(f"{name} got a generator of the wrong device, {generator.device}")

    if name in ("tensor", "as_tensor", "asarray", "new_tensor"):
        if isinstance(args[-1] if args else kwargs["data"], Tensor):
            result = func(*args, **kwargs)
        else:  # built on the host, also from a list of the device's scalars, and then copied
            to_device = to_device and (name == "new_tensor" or asked is not None)
            with torch._C._DisableTorchDispatch():
                result = func(*args, **kwargs)
        is_there = on_device(result) == to_device
        return result if is_there else Move.apply(result, to_device, result.dtype)

    with setting(ambient=to_device):
        result = func(*args, **kwargs)
    if asked is not None and isinstance(result, Tensor) and on_device(result) != to_device:
        with setting(unchecked=True):  # as in zeros_like(x, device=), which copies nothing
            result = Move.apply(result, to_device, result.dtype)
    return pin(result) if pinned else result


def _move(name, args, kwargs):
    x, copy = args[0], kwargs.pop("copy", False)
    if name in ("to", "type_as"):
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args[1:], **kwargs)
        device = state.device if any(map(on_device, tensors_in(args[1:]))) else device
    else:
        device, dtype, layout = torch.device(name), None, None
        non_blocking = kwargs.get("non_blocking", False)
    dtype, layout = dtype or x.dtype, layout or torch.preserve_format
    if device is not None and device.type == "meta":
        return x.to(device, dtype)
    if device is not None and device.type not in ("cpu", state.kind):
        raise RuntimeError(f"this machine has no {device}")
    if device is None or is_ours(device) == on_device(x):
        return x.to(dtype, copy=copy, memory_format=layout)
    return Move.apply(x, is_ours(device), dtype, non_blocking, layout)
