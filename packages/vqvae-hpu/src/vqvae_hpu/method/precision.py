"""Stepping out of mixed precision."""

import torch
from torch import Tensor


def no_autocast(like: Tensor) -> torch.autocast:
    """On that tensor's device. The meta device, where arithmetic is counted, has no autocast."""
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)
