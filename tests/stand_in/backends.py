"""The rest of what a device brings: its module in torch, its collectives and its autocast."""

import functools
import os
import re
import sys
import threading
import warnings
from contextlib import nullcontext
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint

from stand_in.calls import Calls
from stand_in.tags import note_sync, on_device, pin, setting, state, tensors_in

_libraries = []  # a library's kernels last as long as it does


class Stream:
    """Also serves as an event. Everything has always finished."""

    def __init__(self, *_, **__):
        assert threading.current_thread() is threading.main_thread(), "a thread touched the device"

    def __getattr__(self, name):
        return Stream


def fake_device():
    if state.kind == "hpu":
        _fake_gaudi_plugin()
    module = getattr(torch, state.kind)
    module.is_available = lambda: True
    # Changed, so that the device does not draw what the host draws.
    module.manual_seed = module.manual_seed_all = lambda seed: state.rng.manual_seed(seed ^ 1)
    module.get_rng_state = lambda device=None: state.rng.get_state()
    module.set_rng_state = lambda saved, device=None: state.rng.set_state(saved)
    module.synchronize = lambda device=None: note_sync("synchronize")
    if state.kind == "mps":
        torch.backends.mps.is_available = torch.backends.mps.is_macos_or_newer = _always(True)
    if state.kind == "cuda":
        answers = {
            "device_count": int(os.environ.get("WORLD_SIZE", 1)),
            "current_device": state.device.index,
            "set_device": None,
            "is_initialized": True,
            "is_bf16_supported": True,
            "is_current_stream_capturing": False,
            "get_device_name": "NVIDIA H100 80GB HBM3",
            "get_device_capability": (9, 0),
            "max_memory_reserved": 1 << 20,
            "max_memory_allocated": 1 << 20,
            "reset_peak_memory_stats": None,
            "mem_get_info": (1 << 36, 1 << 36),
            "empty_cache": None,
            "stream": nullcontext(),
        }
        vars(module).update({name: _always(answer) for name, answer in answers.items()})
        module.Stream = module.Event = module.current_stream = Stream
        torch.accelerator.current_accelerator = _always(None)
        torch.Tensor.pin_memory = lambda tensor: pin(tensor.clone())


def _always(answer):
    return lambda *_, **__: answer


def _fake_gaudi_plugin():
    for name in ("", ".torch", ".torch.core", ".torch.distributed", ".torch.distributed.hccl"):
        module = module_from_spec(ModuleSpec(f"habana_frameworks{name}", None))
        module.mark_step = module.initialize_distributed_hpu = _always(None)
        sys.modules[module.__name__] = module
    torch.hpu = module_from_spec(ModuleSpec("torch.hpu", None))
    torch.hpu.device_count = _always(1)


def fake_ranks():
    """nccl and hccl become gloo."""
    join = dist.init_process_group
    dist.init_process_group = lambda _backend, **options: join("gloo", **options)
    device_mesh.get_backend = _always("nccl")  # or it would make a real group
    for name in ("__init__", "_pre_forward", "_post_forward"):  # DDP makes its buckets in C++
        method = getattr(DistributedDataParallel, name)
        setattr(DistributedDataParallel, name, setting(ambient=True, unchecked=True)(method))


def fake_autocast():
    """CUDA's lists, from the header that torch ships. Gaudi's are in its plugin, and absent."""
    key = getattr(torch._C.DispatchKey, f"Autocast{state.kind.upper()}")
    header = Path(torch.__file__).with_name("include").joinpath("ATen/autocast_mode.h").read_text()
    _libraries.append(torch.library.Library("aten", "IMPL"))
    for policy in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
        listed = re.search(rf"#define AT_FORALL_{policy}\(_\)(.*?)\n\n", header, re.S)[1]
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", listed):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
                with warnings.catch_warnings(action="ignore"):  # of replacing a kernel
                    _libraries[0].impl(op, functools.partial(_autocast, key, op, policy), key.name)
    torch._C._dispatch_tls_set_dispatch_key_included(key, True)  # tagged tensors lack the key


def _autocast(key, op, policy, *args, **kwargs):
    def is_eligible(x):
        is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
        return is_float and x.dtype != torch.float64 and on_device(x)

    def cast(x):
        if isinstance(x, list | tuple):
            return type(x)(map(cast, x))
        return x.to(dtype) if is_eligible(x) else x

    outside = torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key))
    with outside, torch._C.DisableTorchFunction():
        found = {x.dtype for x in tensors_in((args, kwargs)) if is_eligible(x)}
        if policy == "FP32_SET_OPT_DTYPE":
            if found and not any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values())):
                kwargs["dtype"] = torch.float32
            return op(*args, **kwargs)
        is_wide = policy == "FP32" or (policy == "PROMOTE" and torch.float32 in found)
        dtype = torch.float32 if is_wide else torch.get_autocast_dtype(state.kind)
        return op(*cast(args), **kwargs)


def follow_torch_into_cpp():
    """Three places where torch would see the real device."""
    group, run = torch._C._group_tensors_by_device_and_dtype, torch.autograd._engine_run_backward

    def regroup(lists, with_indices=False):  # optimizers move things to their group's device
        return {
            (state.device if on_device(tensors_in(members[0])[0]) else device, dtype): members
            for (device, dtype), members in group(lists, with_indices).items()
        }

    def backward(*args, **kwargs):  # a function mode is off while it handles `Tensor.backward`
        with Calls():
            return run(*args, **kwargs)

    torch._C._group_tensors_by_device_and_dtype = regroup
    torch.autograd._engine_run_backward = backward
    # Activation checkpointing compares devices, and sees the real one in its first pass only.
    checks = checkpoint._allowed_determinism_checks_to_fns
    checks["default"] = lambda x: {"shape": x.shape, "dtype": x.dtype, "device": on_device(x)}
