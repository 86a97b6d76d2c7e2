"""Choosing a device and a precision, and refusing those that this machine lacks."""

import ctypes
import os
import platform
import resource
import sys

import torch

from gencore.errors import UserError
from gencore.processes import gaudi
from gencore.ranks import Placement
from gencore.settings import MachineConfig

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "hpu": "hccl"}

# Dense bf16 TFLOP/s, from NVIDIA's data sheets. The first name found in the GPU's name counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989}
_PEAKS |= {"A100": 312, "L40S": 362}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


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
    torch.backends.cuda.matmul.allow_tf32 = config.tf32
    torch.backends.cudnn.benchmark = not config.deterministic
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    return torch.device("cuda", index)


def choose_precision(asked: str, kind: str) -> str:
    has_bf16 = kind == "hpu" or (kind == "cuda" and torch.cuda.is_bf16_supported(False))
    if asked == "auto":
        return "bf16" if has_bf16 else "fp32"
    if asked == "bf16" and kind == "cuda" and not has_bf16:
        raise UserError("This GPU has no bfloat16. Use --precision fp16 or fp32.")
    if asked == "fp16" and kind == "hpu":
        raise UserError("Gaudi has no loss scaling for fp16. Use --precision bf16 or fp32.")
    return asked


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
