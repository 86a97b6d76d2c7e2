"""How fast this device convolves, measured in a fraction of a second."""

import time

import torch
import torch.nn.functional as F

_SECONDS = 0.1
# Winograd's convolutions need float32, and make that twice as fast. A margin so wide also keeps
# the choice the same from one measurement to the next.
_LEAST_GAIN_OF_BF16 = 2.5


def convolution_flops(device: torch.device, dtype: torch.dtype | None = None) -> float:
    """The operations a second of a wide 3 × 3 convolution on all of torch's threads, at best."""
    count, width, side = (1, 128, 32) if device.type == "cpu" else (32, 256, 64)
    x, weight = (
        torch.ones(shape, device=device, dtype=dtype).contiguous(memory_format=torch.channels_last)
        for shape in ((count, width, side, side), (width, width, 3, 3))
    )
    laps: list[float] = []
    while len(laps) < 2 or sum(laps[1:]) < _SECONDS:  # the first call chooses a kernel
        began = time.perf_counter()
        F.conv2d(x, weight, padding=1)[0, 0, 0, 0].item()
        laps.append(time.perf_counter() - began)
    return 18 * x.numel() * width / min(laps)


def cpu_gains_by_bf16() -> bool:
    """Whether a frozen convolutional network should run in bfloat16 on this processor."""
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():  # emulated, it is many times slower
        return False
    cpu = torch.device("cpu")
    return convolution_flops(cpu, torch.bfloat16) > _LEAST_GAIN_OF_BF16 * convolution_flops(cpu)
