"""`gencore doctor`: what this machine has, and whether ranks can reach each other."""

import os
import platform
import socket
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata

import torch
import torch.distributed as dist

from gencore import RunError, installed
from gencore.console import printable, size_text
from gencore.processes import World, devices, gaudi, on_every_rank, open_world
from gencore.ranks import Placement, find_placement
from gencore.tools.commands import Doctor

_LIBRARIES = ("gencore", "torch", "torchvision", "numpy", "pillow", "safetensors", "webdataset")
_OPTIONAL = ("transformers", "diffusers", "open_clip_torch", "pyarrow", "wandb", "tensorboard")
_VALUES = 1 << 20


def doctor(args: Doctor) -> None:
    placement = find_placement()
    if placement.rank == 0:
        for name, text in _findings(placement):
            print(printable(f"{name:11} {text}"), flush=True)
    outcome = _all_reduce(replace(args, nproc=args.nproc or _usual_processes(args, placement)))
    if placement.rank == 0:
        print(printable(f"{'all-reduce':11} {outcome}"))


def _findings(placement: Placement) -> Iterator[tuple[str, str]]:
    versions = {name: installed.version(name) for name in (*_LIBRARIES, *_OPTIONAL)}
    yield "system", f"{platform.platform()}, Python {platform.python_version()}"
    yield "versions", ", ".join(f"{name} {found}" for name, found in versions.items() if found)
    yield "absent", ", ".join(name for name, found in versions.items() if not found) or "nothing"
    yield "trainers", ", ".join(sorted(set(_trainers()))) or "none"
    memory = size_text(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    yield "cpu", f"{os.cpu_count()} cores, {memory}; torch uses {torch.get_num_threads()} thread(s)"
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        yield f"cuda:{index}", f"{gpu.name}, {size_text(gpu.total_memory)}"
    if not torch.cuda.is_available():
        build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        yield "cuda", f"no device; this torch is built {build}"
    if torch.backends.mps.is_available():
        yield "mps", "present"
    if gaudi.is_present():
        yield "hpu", "present"
    meeting = f": {placement.size} rank(s), meeting at {placement.address}:{placement.port}"
    yield "launcher", placement.launcher + meeting * (placement.launcher != "none")


def _trainers() -> Iterator[str]:
    for found in metadata.distributions():
        if any(needed.startswith("gencore") for needed in found.requires or ()):
            yield f"{found.name} {found.version}"


def _usual_processes(args: Doctor, placement: Placement) -> int:
    if placement.launcher != "none":
        return 1
    kind = devices.choose_kind(args.device, placement)
    return {"cpu": 2, "cuda": torch.cuda.device_count()}.get(kind, 1)


@on_every_rank
def _all_reduce(args: Doctor) -> str:
    with open_world(args) as world:
        if world.size == 1:
            return f"not tried with one rank on {world.kind}; --device cpu --nproc 2 tries gloo"
        _sum_of_ranks(world)  # the first one also connects
        start = time.perf_counter()
        total = _sum_of_ranks(world)
        seconds = time.perf_counter() - start
        expected = world.size * (world.size + 1) // 2
        if world.any(not bool((total == expected).all())):
            raise RunError("The all-reduce gave a wrong sum. Check the network and the driver.")
        hosts = set(world.gather(socket.gethostname()))
        return (
            f"right, over {world.size} × {world.kind} on {len(hosts)} machine(s) with "
            f"{dist.get_backend()}: {size_text(total.nbytes)} in {1000 * seconds:.1f} ms"
        )


def _sum_of_ranks(world: World) -> torch.Tensor:
    values = torch.full((_VALUES,), world.rank + 1.0, device=world.device)
    dist.all_reduce(values)
    return values.cpu()
