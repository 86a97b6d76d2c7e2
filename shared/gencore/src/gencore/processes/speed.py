"""How fast this device convolves, measured in a fraction of a second."""

import time
from typing import Any

import torch
import torch.nn.functional as F

_WIDTH, _SECONDS, _LONG_ENOUGH = 128, 0.1, 0.002
# Winograd's convolutions need float32, and make that twice as fast. A margin so wide also keeps
# the choice the same from one measurement to the next.
_LEAST_GAIN_OF_BF16 = 2.5


def convolution_flops(device: torch.device, dtype: torch.dtype | None = None) -> float:
    """The operations a second of a wide 3 × 3 convolution on all of torch's threads, at best."""
    layout: dict[str, Any] = {
        "device": device,
        "dtype": dtype,
        "memory_format": torch.channels_last,
    }
    weight = torch.empty(_WIDTH, _WIDTH, 3, 3, **layout).fill_(1)
    for count in (1, 16, 256):  # an accelerator is busy only with many pictures
        x, laps = torch.empty(count, _WIDTH, 32, 32, **layout).fill_(1), list[float]()
        while len(laps) < 2 or sum(laps[1:]) < _SECONDS:  # the first call chooses a kernel
            began = time.perf_counter()
            F.conv2d(x, weight, padding=1)[0, 0, 0, 0].item()
            laps.append(time.perf_counter() - began)
        if device.type == "cpu" or min(laps) > _LONG_ENOUGH:
            break
    return 18 * x.numel() * _WIDTH / min(laps)


def cpu_gains_by_bf16() -> bool:
    """Whether a frozen convolutional network should run in bfloat16 on this processor."""
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():  # emulated, it is many times slower
        return False
    cpu = torch.device("cpu")
    return convolution_flops(cpu, torch.bfloat16) > _LEAST_GAIN_OF_BF16 * convolution_flops(cpu)
