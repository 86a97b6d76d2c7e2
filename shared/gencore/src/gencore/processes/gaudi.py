"""Everything that touches Intel Gaudi's plugin. It is imported only when that device is wanted."""

import importlib
import importlib.util
import os
from typing import Any

import torch

from gencore.errors import UserError
from gencore.processes.ranks import Placement

DDP_ARGUMENTS = {"bucket_cap_mb": 256}


def is_present() -> bool:
    if importlib.util.find_spec("habana_frameworks") is None:
        return False
    _plugin("core")  # registers torch.hpu
    return bool(torch.hpu.is_available())  # type: ignore[attr-defined]


def require() -> None:
    if importlib.util.find_spec("habana_frameworks") is None:
        raise UserError(
            "--device hpu needs habana-torch-plugin, which is not installed. Get it with Intel's "
            "torch from `habanalabs-installer.sh install --type pytorch` or Intel's Docker image, "
            "or choose another --device."
        )
    if not is_present():
        raise UserError("--device hpu: the plugin finds no Gaudi card. Check `hl-smi`.")


def open_device(placement: Placement) -> torch.device:
    if placement.size > 1:
        _plugin("distributed.hccl").initialize_distributed_hpu(
            world_size=placement.size, rank=placement.rank, local_rank=placement.local_rank
        )
    return torch.device("hpu")  # a process sees one card


def is_lazy() -> bool:
    try:
        return bool(_plugin("utils.internal").is_lazy())
    except (ImportError, AttributeError):  # that name is private to the plugin
        return os.environ.get("PT_HPU_LAZY_MODE") == "1"


def mark_step() -> None:
    """End the current graph in lazy mode; nothing in eager mode."""
    _plugin("core").mark_step()


def compile_backend() -> str:
    if is_lazy():
        raise UserError("--compile needs Gaudi's eager mode. Set PT_HPU_LAZY_MODE=0, or drop it.")
    return "hpu_backend"


def fused_adamw() -> Any:
    return _plugin("hpex.optimizers").FusedAdamW


def _plugin(module: str) -> Any:
    return importlib.import_module(f"habana_frameworks.torch.{module}")
