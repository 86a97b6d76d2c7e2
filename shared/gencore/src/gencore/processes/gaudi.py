"""Everything that touches Intel Gaudi's plugin. It is imported only when that device is wanted."""

import importlib
import importlib.util
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gencore.errors import UserError
from gencore.ranks import Placement

DEVICE = "hpu"  # a process sees one card, so there is no index
DDP_ARGUMENTS = {"bucket_cap_mb": 256}
_INSTALL = (
    "Get it with Intel's torch from `habanalabs-installer.sh install --type pytorch` or Intel's "
    "Docker image"
)


def is_present() -> bool:
    if importlib.util.find_spec("habana_frameworks") is None:
        return False
    try:
        _plugin("core")  # registers torch.hpu
    except (ImportError, AssertionError, OSError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:300].rstrip(".")
        raise UserError(
            f"habana-torch-plugin is installed, but does not load with torch {torch.__version__}: "
            f"{reason}. {_INSTALL}, or name another --device."
        ) from None
    return bool(torch.hpu.is_available())  # type: ignore[attr-defined]


def require() -> None:
    if importlib.util.find_spec("habana_frameworks") is None:
        raise UserError(
            f"--device hpu needs habana-torch-plugin, which is not installed. {_INSTALL}, "
            "or choose another --device."
        )
    if not is_present():
        raise UserError("--device hpu: the plugin finds no Gaudi card. Check `hl-smi`.")


def open_device(placement: Placement) -> torch.device:
    if placement.size > 1:  # the import registers the backend, and the call picks this rank's card
        _plugin("distributed.hccl").initialize_distributed_hpu(
            world_size=placement.size, rank=placement.rank, local_rank=placement.local_rank
        )
    return torch.device(DEVICE)


def is_lazy() -> bool:
    try:
        return bool(_plugin("utils.internal").is_lazy())
    except (ImportError, AttributeError):  # that name is private to the plugin
        return os.environ.get("PT_HPU_LAZY_MODE") == "1"


def mark_step() -> None:
    """End the current graph in lazy mode; nothing in eager mode."""
    _plugin("core").mark_step()


def mark_each_call(module: nn.Module) -> None:
    """End the graph after each call, or lazy mode compiles all of a sampler's steps as one."""
    if any(parameter.device.type == "hpu" for parameter in module.parameters()):
        module.register_forward_hook(lambda module, *_: None if module.training else mark_step())


def compile_backend() -> str:
    if is_lazy():
        raise UserError("--compile needs Gaudi's eager mode. Set PT_HPU_LAZY_MODE=0, or drop it.")
    return "hpu_backend"


def fused_adamw(optimizer: Optimizer, parameters: Sequence[Tensor]) -> Optimizer:
    """The plugin's AdamW with all of `optimizer`'s settings: its own defaults are not torch's."""
    settings = optimizer.defaults
    is_plain_adam = type(optimizer) is torch.optim.Adam and not settings["weight_decay"]
    if not (isinstance(optimizer, torch.optim.AdamW) or is_plain_adam) or settings["amsgrad"]:
        raise UserError(
            "--fused-adamw replaces AdamW, or Adam without weight decay, and neither with amsgrad. "
            f"It cannot stand for this run's {type(optimizer).__name__}. Drop the flag."
        )
    explicit = {name: settings[name] for name in ("lr", "betas", "eps", "weight_decay")}
    return _plugin("hpex.optimizers").FusedAdamW(parameters, **explicit)


def counts_steps_by_group(optimizer: Optimizer) -> bool:
    """Whether `group["step"]` holds what torch's optimizers keep with each parameter."""
    return type(optimizer).__name__ == "FusedAdamW"


def _plugin(module: str) -> Any:
    return importlib.import_module(f"habana_frameworks.torch.{module}")
