"""DDP, FSDP2, activation checkpointing and compilation, applied from outside the model."""

import functools
import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from gencore.errors import UserError
from gencore.processes import World, gaudi
from gencore.settings import RunConfig
from gencore.training.flops import FlopMeter


def distribute(
    model: nn.Module,
    world: World,
    config: RunConfig,
    *,
    blocks: Iterable[nn.Module] = (),
    unused_parameters: bool = False,
    half_blocks: Iterable[nn.Module] = (),
) -> nn.Module:
    """The module to call in training. `model` keeps its keys, and is what gets saved.

    FSDP replaces the parameters, gathering those of one of `blocks` at a time. So make an `EMA`
    before this call and the optimizer after it. Buffers are never synchronised. Activation
    checkpointing runs each of `blocks` twice, so they may keep no running statistics.
    `half_blocks` are those of them that run wholly under autocast, which rounds their weights: on
    CUDA, FSDP gathers these in half precision.
    """
    net, blocks = model, list(blocks)
    meter = FlopMeter(model) if world.peak_flops else None
    if config.activation_checkpointing:
        for block in blocks:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    if world.fused_adamw and world.size > 1 and config.sharding == "fsdp":
        raise UserError("--fused-adamw is not supported with FSDP. Drop it, or use --sharding ddp.")
    if world.size > 1 and config.sharding == "fsdp":
        _shard(model, blocks, set(half_blocks), world)
    elif world.size > 1:
        net = _replicate(model, world, unused_parameters, config.deterministic)
    if config.compile:
        backend = gaudi.compile_backend() if world.kind == "hpu" else "inductor"
        net = cast(nn.Module, torch.compile(net, backend=backend))
    if meter:
        net.register_forward_pre_hook(meter, with_kwargs=True)
        vars(net)["flop_meter"] = meter  # for `Updater`
    return net


@contextmanager
def gradient_sync(net: Any, enabled: bool) -> Iterator[None]:
    """Whether the backward passes in this block average gradients over ranks."""
    if hasattr(net, "set_requires_gradient_sync"):
        net.set_requires_gradient_sync(enabled)
    if hasattr(net, "no_sync") and not enabled:
        with net.no_sync():
            yield
    else:
        yield


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def full_tensor(tensor: Any) -> Tensor:
    """All of a tensor that FSDP may have split. Call it on every rank."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def shard_like(tensor: Tensor, like: Any) -> Tensor:
    """This rank's share of a whole tensor, if `like` is split; otherwise the tensor itself."""
    if not is_sharded(like) or tensor.shape != like.shape:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


def _shard(model: nn.Module, blocks: list[nn.Module], half: set[nn.Module], world: World) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    world.barrier()  # as in `_replicate`
    mesh = init_device_mesh(world.device.type, (torch.distributed.get_world_size(),))
    dtype = world.autocast_dtype if world.kind == "cuda" else None
    for block in blocks:
        gathered = dtype if block in half else None  # gradients are summed in float32 either way
        policy = MixedPrecisionPolicy(gathered, torch.float32, cast_forward_inputs=False)
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh)


def _replicate(model: nn.Module, world: World, unused_parameters: bool, exact: bool) -> nn.Module:
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    arguments: dict[str, Any] = {
        "forward_sync_buffers" if is_renamed else "broadcast_buffers": False,
        "gradient_as_bucket_view": True,
        # Otherwise DDP regroups its buckets after a process's first step. Sums over three or more
        # ranks depend on that grouping, so the first step after a resume would round differently.
        "find_unused_parameters": unused_parameters or (exact and world.size > 2),
    }
    if world.kind == "hpu":
        arguments |= gaudi.DDP_ARGUMENTS
    world.barrier()  # a rank's downloads and previews must not run down the collective timeout
    return DistributedDataParallel(model, **arguments)
