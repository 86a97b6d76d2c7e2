"""Choosing a device and a precision, and refusing those that this machine lacks."""

import ctypes
import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from gencore.errors import UserError
from gencore.processes import gaudi
from gencore.processes.world import World
from gencore.ranks import Placement
from gencore.settings import MachineConfig

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "hpu": "hccl"}

# Dense bf16 TFLOP/s, from NVIDIA's data sheets. The first name found in the GPU's name counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989}
_PEAKS |= {"A100": 312, "L40S": 362}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_USABLE_MEMORY = 0.85


def choose_kind(asked: str, placement: Placement) -> str:
    if asked == "auto":
        if torch.cuda.is_available():
            return "cuda"
        if gaudi.is_present():
            return "hpu"
        return "mps" if torch.backends.mps.is_available() and placement.size == 1 else "cpu"
    if asked == "hpu":
        gaudi.require()
    elif not getattr(torch, asked).is_available():
        raise UserError(
            f"--device {asked}: torch {torch.__version__} finds no such device here. "
            "Check the driver and the torch build, or use --device cpu."
        )
    if asked == "mps" and placement.size > 1:
        raise UserError("--device mps runs in one process. Drop --nproc, or use --device cpu.")
    return asked


def open_device(kind: str, placement: Placement, config: MachineConfig) -> torch.device:
    if kind == "hpu":
        return gaudi.open_device(placement)
    if kind == "cpu" and config.cpu_kernels:
        _keep_freed_memory()
    if kind != "cuda":
        return torch.device(kind)
    count = torch.cuda.device_count()
    # With --gpus-per-task, srun shows each task only its own GPU.
    index = 0 if count == 1 and placement.launcher == "srun" else placement.local_rank
    if index >= count:
        raise UserError(f"This machine has {count} GPUs. Start at most that many processes on it.")
    torch.cuda.set_device(index)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = config.tf32
    torch.backends.cudnn.benchmark = not config.deterministic
    return torch.device("cuda", index)


@contextmanager
def deterministic_kernels(*, strict: bool) -> Iterator[None]:
    """For CUDA. Only if `strict` does fused attention's backward pass repeat exactly."""
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True, warn_only=not strict)
    try:
        yield
    except RuntimeError as error:
        operation, found, _ = str(error).partition(" does not have a deterministic implementation")
        if not found:
            raise
        raise UserError(
            f"torch has no repeatable CUDA kernel for {operation}, which this run needs. Add "
            "--no-deterministic; a resumed run then differs from an unbroken one by rounding."
        ) from error
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)


def upload(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """A host tensor on `device`. Unlike a plain `to`, it does not wait for CUDA's queued work."""
    if torch.device(device).type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def without_fp16(device: torch.device) -> AbstractContextManager[object]:
    """For frozen networks that overflow in float16, as T5 and some VAEs do. bfloat16 stays on."""
    is_fp16 = torch.get_autocast_dtype(device.type) == torch.float16
    return torch.autocast(device.type, enabled=False) if is_fp16 else nullcontext()


def choose_precision(asked: str, kind: str) -> str:
    has_bf16 = kind == "hpu" or (kind == "cuda" and torch.cuda.is_bf16_supported(False))
    if asked == "auto":
        return "bf16" if has_bf16 else "fp32"
    if asked == "bf16" and kind == "cuda" and not has_bf16:
        raise UserError("This GPU has no bfloat16. Use --precision fp16 or fp32.")
    if asked == "fp16" and kind == "hpu":
        raise UserError("Gaudi has no loss scaling for fp16. Use --precision bf16 or fp32.")
    return asked


def precisions_to_try(world: World) -> tuple[str, ...]:
    """Those that only a measurement can choose from; none if `auto` is sure. Collective."""
    if world.kind == "cuda" and world.any(not torch.cuda.is_bf16_supported(False)):
        return "fp32", "fp16"
    has_bf16 = world.kind == "mps" and torch.backends.mps.is_macos_or_newer(14, 0)
    return ("fp32", "bf16") if has_bf16 or cpus_have_bf16(world) else ()


def cpus_have_bf16(world: World) -> bool:
    """Whether all ranks train on processors with bfloat16 in hardware. Others emulate it slowly."""
    return world.kind == "cpu" and not world.any(not torch.cpu._is_avx512_bf16_supported())


@contextmanager
def leaving_room(device: torch.device) -> Iterator[None]:
    """Work that nearly fills a GPU counts as too large: previews and collectives need some too."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        room = _USABLE_MEMORY * torch.cuda.mem_get_info()[1]
    yield
    if device.type == "cuda" and torch.cuda.max_memory_allocated() > room:
        raise torch.OutOfMemoryError("nearly out of memory")


def peak_flops(device: torch.device, precision: str, tf32: bool) -> float | None:
    """What the device's tensor cores can do in a second, if they are in use and it is known."""
    if device.type != "cuda" or (precision == "fp32" and not tf32):
        return None
    name = torch.cuda.get_device_name(device)
    peaks = (peak for part, peak in _PEAKS.items() if f" {part} " in f" {name} ".replace("-", " "))
    peak = None if "MIG" in name else next(peaks, None)
    return peak and peak * 1e12 / (2 if precision == "fp32" else 1)


def peak_process_bytes() -> int:
    """The most host memory that this process has held."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _keep_freed_memory() -> None:
    """glibc hands freed memory back to the kernel, which must then clear them again each step."""
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        # The limit that glibc reaches by itself. Larger blocks would fragment the heap badly.
        library.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        library.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
