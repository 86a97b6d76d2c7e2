"""A stand-in accelerator: CPU tensors that claim to be on CUDA, MPS or Gaudi, and act that way.

Mixed devices, float64 where there is none, a generator of the wrong device and kernels that do not
repeat all fail, and each time that the host would wait is noted. It says nothing of speed, memory
or real kernels, and it leans on torch's private names. `install` changes the process for good.
"""

import os

import torch
import torch._dynamo  # before the patches, since it unwraps the real `is_available` functions

from stand_in import backends
from stand_in.calls import Calls, Generator
from stand_in.kernels import Kernels
from stand_in.tags import state

__all__ = ["install", "state"]


def install(kind):
    state.kind, state.device = kind, torch.device(kind, int(os.environ.get("LOCAL_RANK", 0)))
    backends.fake_device()
    backends.fake_ranks()
    backends.fake_autocast()
    backends.follow_torch_into_cpp()
    torch.Generator = Generator
    Calls().__enter__()
    Kernels().__enter__()
