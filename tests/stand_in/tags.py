"""A tensor is on the device if its storage carries a tag, so views and tied weights agree."""

import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass
class State:
    kind: str = "cpu"
    device: torch.device | None = None
    rng: torch.Generator = field(default_factory=torch.Generator)
    """The device's default generator."""
    syncs: list[str] = field(default_factory=list)
    """Each time that the host would have waited for the device, with its place in the source."""
    ambient: bool = False
    """Whether tensors that C++ makes without being told a device land on ours."""
    unchecked: bool = False
    """Set where torch's own code moves tensors in ways that the tags cannot follow."""


state = State()


@contextmanager
def setting(**values):
    before = {name: getattr(state, name) for name in values}
    vars(state).update(values)
    try:
        yield
    finally:
        vars(state).update(before)


def storage_of(tensor):
    tensor = getattr(tensor, "_local_tensor", tensor)  # of a DTensor
    tensor = getattr(tensor, "elem", tensor)  # of a collective's result
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def on_device(tensor):
    return getattr(storage_of(tensor), "on_device", False)


def is_pinned(tensor):
    return getattr(storage_of(tensor), "pinned", False)


def is_ours(device):
    return isinstance(device, int) or torch.device(device).type == state.kind


def tag(tensor):
    if tensor.dtype in (torch.float64, torch.complex128) and state.kind != "cuda":
        raise TypeError(f"{state.kind} has no float64")
    if not tensor.is_meta and (storage := storage_of(tensor)) is not None:
        storage.on_device = True  # torch keeps one Python object for each storage
    return tensor


def pin(tensor):
    storage_of(tensor).pinned = True
    return tensor


def tensors_in(tree):
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        return [tensor for branch in tree for tensor in tensors_in(branch)]
    return [tree] if isinstance(tree, Tensor) else []


def note_sync(what):
    frames = [f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_stack(None)]
    # FSDP makes a buffer in C++ during the backward pass, which wrongly seems to be on the host.
    is_false = what == "copy to the device" and any("/fsdp/" in frame for frame in frames)
    if not (state.unchecked or is_false):
        outside = (f for f in frames if "/torch/" not in f and "/stand_in/" not in f)
        state.syncs.append(f"{what} at {next(outside, '?')}")


def note_copy(host, non_blocking, *, to_device):
    """A blocking copy waits in either direction, and so does any into pageable memory."""
    if not (non_blocking and (to_device or is_pinned(host))):
        note_sync("copy to the device" if to_device else "copy to the host")
