"""Joining the other ranks, and leaving them again."""

import itertools
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import cast

import torch.distributed as dist

from gencore.errors import RunError, UserError
from gencore.processes import devices
from gencore.processes.launch import STORE_VARIABLE
from gencore.processes.world import World
from gencore.ranks import Placement, find_placement
from gencore.settings import MachineConfig, RunConfig

# A process may join again, for the next job of a sweep, and must not find its old addresses.
_joins = itertools.count()


@contextmanager
def open_world(config: MachineConfig) -> Iterator[World]:
    """Pick the device and join the ranks of torchrun, srun, accelerate or `--nproc`."""
    placement = find_placement()
    if placement.size > 1:
        os.environ.update(placement.variables())  # Gaudi's plugin reads them when imported
    kind = devices.choose_kind(config.device, placement)
    device = devices.open_device(kind, placement, config)
    precision = devices.choose_precision(config.precision, kind)
    fused_adamw = isinstance(config, RunConfig) and config.fused_adamw
    if fused_adamw and kind != "hpu":
        raise UserError(f"--fused-adamw is Gaudi's, and this runs on {kind}. Use --no-fused-adamw.")
    world = World(placement.rank, placement.size, device, kind, precision, fused_adamw=fused_adamw)
    if isinstance(config, RunConfig):
        given = config.peak_tflops and config.peak_tflops * 1e12
        world.peak_flops = given or devices.peak_flops(device, precision, config.tf32)
    with ExitStack() as exits:
        if kind == "cuda" and config.deterministic:
            exits.enter_context(devices.deterministic_kernels(strict=isinstance(config, RunConfig)))
        if placement.size > 1:
            exits.enter_context(_among_ranks(world, placement, config.collective_timeout))
        world.cores = _share_of_cores(world)
        yield world


def _share_of_cores(world: World) -> int:
    """Ranks on one machine that may use the same cores divide them."""
    own = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
    places = world.gather([socket.gethostname(), sorted(own)])
    return max(min(len(place[1]) // places.count(place) for place in places), 1)


@contextmanager
def _among_ranks(world: World, placement: Placement, timeout: int) -> Iterator[None]:
    is_ours = not dist.is_initialized()
    try:
        if is_ours:
            _join(placement, devices.BACKENDS[world.kind], timedelta(seconds=timeout))
        control = dist.new_group(backend="gloo", timeout=timedelta(days=7))
    except RuntimeError as error:
        raise _no_interface(placement, error) from None
    world.control = cast(dist.ProcessGroup, control)
    yield
    # Not after an error: the others may never arrive, and exiting is what tells them.
    world.barrier()
    dist.destroy_process_group(None if is_ours else world.control)


def _no_interface(placement: Placement, error: RuntimeError) -> Exception:
    """By itself, gloo takes the address of this machine's name, which others may not reach."""
    chosen, names = os.environ.get("GLOO_SOCKET_IFNAME"), [n for _, n in socket.if_nameindex()]
    is_unknown = chosen and not set(chosen.split(",")) <= set(names)
    return (UserError if is_unknown else RunError)(
        f"Rank {placement.rank} could not connect to the others: {str(error).splitlines()[0]}. "
        f"Set GLOO_SOCKET_IFNAME, now {chosen or 'unset'}, to a network interface that all nodes "
        f"reach. This one has {', '.join(names)}."
    )


def _join(placement: Placement, backend: str, timeout: timedelta) -> None:
    file = os.environ.get(STORE_VARIABLE)
    try:
        if file:
            store: dist.Store = dist.FileStore(file, placement.size)
        else:
            store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
        # torchrun keeps its store over restarts, with the dead ranks' addresses in it.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        dist.init_process_group(
            backend,
            store=dist.PrefixStore(f"attempt-{attempt}-{next(_joins)}", store),
            rank=placement.rank,
            world_size=placement.size,
            timeout=timeout,
        )
    except dist.DistError as error:
        raise RunError(
            f"Rank {placement.rank} of {placement.size} could not meet the others at "
            f"{placement.address}:{placement.port}: {str(error).splitlines()[0]}"
        ) from None
