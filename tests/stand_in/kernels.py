"""Below autograd: every kernel, forward and backward."""

import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stand_in.tags import note_copy, note_sync, on_device, state, tag, tensors_in

_INDEXING = re.compile(r"(_unsafe_)?index(_put_?)?|_index_put_impl_")
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "allclose", "bincount"}
_WAITING |= {"_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors", "is_nonzero"}
# These add in any order on CUDA, and have no deterministic form.
_UNREPEATABLE = re.compile(
    r"(_?upsample_(bi|tri)?(linear|cubic).*|_?adaptive_(avg|max)_pool.d|avg_pool3d|grid_sampler_.d"
    r"|reflection_pad[13]d)_backward|nll_loss2d_forward|histc"
)


class Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented
        with torch._C.DisableTorchFunction():
            return _run(func, args, kwargs or {})


def _run(func, args, kwargs):
    name, inputs = func.overloadpacket.__name__, tensors_in((args, kwargs))
    is_meta = any(x.is_meta for x in inputs) or str(kwargs.get("device")) == "meta"
    if is_meta or name in ("lift_fresh", "set_") or func.namespace == "profiler":
        return func(*args, **kwargs)
    if name == "copy_":
        to_device, from_device = map(on_device, args[:2])
        if to_device != from_device and (from_device or args[1].dim()):
            note_copy(args[int(to_device)], len(args) > 2 and args[2], to_device=to_device)
        return func(*args, **kwargs)

    if any(map(on_device, inputs)):
        if "c10d" not in func.namespace:
            _check(func, name, args, kwargs)
    elif inputs or not state.ambient or _stays_on_host(name, kwargs.get("dtype")):
        return func(*args, **kwargs)
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    result = _draw(func, args, kwargs) if is_random else func(*args, **kwargs)
    for output in tensors_in(result):
        if not any(output is x for x in inputs):
            tag(output)
    return result


def _stays_on_host(name, dtype):
    """A Python number that torch wraps, and DDP's map of used parameters."""
    is_number = name == "scalar_tensor" and dtype == torch.float64
    return is_number or (state.unchecked and dtype == torch.int32)


def _check(func, name, args, kwargs):
    operands = tensors_in((args, kwargs))
    if _INDEXING.fullmatch(name):
        if not on_device(args[0]):
            raise RuntimeError("a host tensor cannot take indices that are on the device")
        indices = tensors_in(args[1])
        operands = [x for x in operands if not any(x is index for index in indices)]
        if any(not on_device(index) or index.dtype == torch.bool for index in indices):
            note_sync("a host or boolean index")
    written = args[0] if func._schema.is_mutable and "out" not in kwargs else None
    on_host = [x for x in operands if not on_device(x) and x.numel() and (x.dim() or x is written)]
    if on_host and not state.unchecked:
        raise RuntimeError(f"{func} got tensors on {state.device} and on the CPU")
    if name in _WAITING or (name == "repeat_interleave" and "output_size" not in kwargs):
        note_sync(name)
    if state.kind == "cuda" and torch.are_deterministic_algorithms_enabled():
        # Fused attention has a deterministic form, which `warn_only` does not choose.
        is_lax = torch.is_deterministic_algorithms_warn_only_enabled()
        if _UNREPEATABLE.match(name) or (is_lax and re.match("_scaled_dot.*backward", name)):
            raise RuntimeError(f"{name} does not have a deterministic implementation")


def _draw(func, args, kwargs):
    """From the device's default generator, which leaves the host's alone."""
    host = torch.default_generator.get_state()
    torch.default_generator.set_state(state.rng.get_state())
    result = func(*args, **kwargs)
    state.rng.set_state(torch.default_generator.get_state())
    torch.default_generator.set_state(host)
    return result
