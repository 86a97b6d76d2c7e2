"""A recording stand-in for Intel's plugin. The card is the CPU, and hccl is gloo.

It patches torch for good, so only subprocesses import it, through PYTHONPATH. Each rank appends its
events to `$FAKE_GAUDI/RANK.jsonl`. With FAKE_GAUDI_OPERATIONS set, it also watches every operation.
"""

import importlib.abc
import importlib.util
import json
import math
import os
import sys
import traceback
import zlib
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gencore.processes import gaudi

VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "PT_HPU_LAZY_MODE")
WAITING_OPERATIONS = ("_local_scalar_dense", "bincount", "nonzero", "unique", "masked_select")
graph = []  # operations and their shapes since the last mark
modules_on_card = []


def record(event, **details):
    with open(f"{os.environ['FAKE_GAUDI']}/{os.environ.get('RANK', 0)}.jsonl", "a") as file:
        file.write(json.dumps({"event": event, **details}, default=str) + "\n")


def spy(owner, name, before):
    """Call `before` ahead of `owner.name`; it may return other arguments to go on with."""
    original = getattr(owner, name)

    def wrapper(*args, **kwargs):
        args, kwargs = before(*args, **kwargs) or (args, kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


def mark_step():
    record("mark", graph=zlib.crc32(repr(graph).encode()), operations=len(graph))
    graph.clear()


def is_lazy():
    return os.environ.get("PT_HPU_LAZY_MODE") == "1"


def waited(what):
    # torch's optimizers keep their step counts on the host, where reading them is free.
    if not any(frame.name == "_get_value" for frame in traceback.extract_stack(limit=8)):
        record("wait", what=what)


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        shapes = [tuple(x.shape) for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        graph.append((str(operation), shapes))
        if any(name in str(operation) for name in WAITING_OPERATIONS):
            waited(str(operation))
        return operation(*args, **kwargs or {})


class FusedAdamW(torch.optim.Optimizer):
    """As the plugin's: other defaults, a count for each group, and the correction in the rate."""

    def __init__(self, params, **given):
        record("FusedAdamW", **given)
        defaults = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.0}
        super().__init__(params, defaults | given)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            count = group["step"] = group.get("step", 0) + 1
            first, second = group["betas"]
            rate = group["lr"] * math.sqrt(1 - second**count) / (1 - first**count)
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                if not state:
                    state.update(step=0, exp_avg=0 * weight, exp_avg_sq=0 * weight)
                mean = state["exp_avg"].lerp_(weight.grad, 1 - first)
                square = state["exp_avg_sq"].lerp_(weight.grad.square(), 1 - second)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.addcdiv_(mean, square.sqrt() + group["eps"], value=-rate)


def saving(kind, content, **details):
    card = {t.data_ptr() for module in modules_on_card for t in module.state_dict().values()}
    tensors = [leaf for leaf in tree_leaves(content) if isinstance(leaf, torch.Tensor)]
    on_card = sum(tensor.data_ptr() in card for tensor in tensors)
    record(kind, tensors=len(tensors), on_card=on_card, **details)


def load_core():
    if os.environ.get("FAKE_GAUDI_CARD") == "broken":
        raise AssertionError("Current torch version is not the one the plugin was built for")
    torch.hpu = SimpleNamespace(is_available=lambda: os.environ.get("FAKE_GAUDI_CARD") != "absent")
    gaudi.DEVICE = "cpu"  # the one place where gencore is told that there is no card

    def autocast(self, device_type, **options):
        if options.get("enabled", True):
            record("autocast", device=device_type, **options)
        return (self, "cpu"), options

    def to(module, *_, **__):
        modules_on_card.append(module)
        record("move")

    def compile_(model, backend):
        record("compile", backend=backend)
        return model

    def save(content, file, pickle_protocol=4):  # the plugin's default in lazy mode
        saving("torch.save", content, protocol=pickle_protocol)
        return (content, file), {"pickle_protocol": pickle_protocol}

    from torch.distributed import checkpoint

    spy(torch.autocast, "__init__", autocast)
    spy(torch.nn.Module, "to", to)
    spy(torch, "manual_seed", lambda seed: record("seed", seed=seed))
    spy(torch, "save", save)
    spy(checkpoint, "save", lambda content, **_: saving("checkpoint", content))
    spy(torch.Tensor, "backward", lambda *_, **__: record("backward"))
    spy(torch.amp.GradScaler, "__init__", lambda *_, enabled: record("scaler", enabled=enabled))
    spy(DistributedDataParallel, "__init__", lambda *_, **options: record("ddp", **options))
    register_optimizer_step_post_hook(lambda *_: record("step"))
    torch.compile = compile_
    if os.environ.get("FAKE_GAUDI_OPERATIONS"):
        for name in ("cpu", "tolist", "numpy"):
            spy(torch.Tensor, name, lambda *_, name=name, **__: waited(name))
        Operations().__enter__()
    return {"mark_step": mark_step}


def load_hccl():
    def join(backend, **options):
        record("init_process_group", backend=backend)
        return ("gloo",), options

    spy(dist, "init_process_group", join)
    return {"initialize_distributed_hpu": lambda **ranks: record("initialize", **ranks)}


MODULES = {
    "torch": dict,
    "torch.core": load_core,
    "torch.distributed": dict,
    "torch.distributed.hccl": load_hccl,
    "torch.hpex": dict,
    "torch.hpex.optimizers": lambda: {"FusedAdamW": FusedAdamW},
    "torch.utils": dict,
    "torch.utils.internal": lambda: {"is_lazy": is_lazy},
}


class Submodules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        package, _, rest = name.partition(".")
        if package == "habana_frameworks" and rest in MODULES:
            return importlib.util.spec_from_loader(name, self, is_package=True)
        return None

    def exec_module(self, module):
        name = module.__name__.partition(".")[2]
        record(f"import {name}")
        vars(module).update(MODULES[name]())


record("import", **{name: os.environ.get(name) for name in VARIABLES})
sys.meta_path.insert(0, Submodules())
