"""Each package's real commands on CUDA. Skipped without a GPU, unless TEST_DEVICE=cpu.

The packages need only be importable, so benchmarks/first_gpu.py can run these from a bare tree.
"""

import json
import math
import os
import shutil
import sys
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from forking import in_fork, run_here
from store import sampling
from trainers import STEPS, metrics, same_bits, weights

from gencore.processes.devices import BACKENDS
from gencore.training import distribute

DEVICE, GPUS = os.environ.get("TEST_DEVICE", "cuda"), torch.cuda.device_count()
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not GPUS, reason="needs a CUDA device")


def train(trainer, run_dir, *flags, run=run_here):
    command = trainer.training(run_dir, "--device", DEVICE, "--keep-last", 0, *flags)
    _, messages = in_fork(run, command)
    assert f"× {DEVICE}" in messages or "--nproc" in flags  # those ranks write past this one
    losses = [row["loss"] for row in metrics(run_dir)]
    assert len(losses) == STEPS and all(map(math.isfinite, losses))
    return losses


def assert_resumes_exactly(trainer, steady, *flags, **options):
    """From a copy that has lost all but its first half."""
    broken = shutil.copytree(steady, steady.with_name("broken"))
    (broken / "model.safetensors").unlink()
    for checkpoint in broken.glob("checkpoints/step-*"):
        if int(checkpoint.name[5:]) > STEPS // 2:
            shutil.rmtree(checkpoint)
    train(trainer, broken, *flags, **options)
    assert same_bits(weights(broken), weights(steady))


@pytest.fixture(scope="module")
def in_fp32(trainer, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("fp32") / "steady"
    return run_dir, train(trainer, run_dir, "--precision", "fp32")


def test_fp32_resumes_exactly_and_loads_on_the_cpu(trainer, in_fp32, tmp_path):
    assert_resumes_exactly(trainer, in_fp32[0], "--precision", "fp32")
    for device in {DEVICE, "cpu"}:
        in_fork(run_here, sampling(trainer, in_fp32[0], tmp_path / device, "--device", device))
        assert any((tmp_path / device).iterdir())
        if "eval" in trainer.verbs:
            flags = ["--device", device, *trainer.flags("eval")]
            scores, _ = in_fork(run_here, trainer.command("eval", in_fp32[0], *flags))
            assert json.loads(scores)["step"] == STEPS


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32_and_resumes_exactly(trainer, in_fp32, precision, tmp_path):
    if (DEVICE, precision) == ("cuda", "bf16") and not torch.cuda.is_bf16_supported(False):
        pytest.skip("this GPU has no bfloat16")
    losses = train(trainer, tmp_path / "steady", "--precision", precision)
    assert losses[0] == pytest.approx(in_fp32[1][0], rel=0.05) and losses != in_fp32[1]
    assert metrics(tmp_path / "steady")[-1].get("skipped_updates", 0) < STEPS // 2
    assert_resumes_exactly(trainer, tmp_path / "steady", "--precision", precision)


def test_compiled_training_follows_eager(trainer, in_fp32, tmp_path):
    losses = train(trainer, tmp_path, "--precision", "fp32", "--compile")
    # Only roughly, since inductor draws its own dropout.
    assert sum(losses[:5]) == pytest.approx(sum(in_fp32[1][:5]), rel=0.05)


def run_in_a_group_of_one(command):
    """One GPU cannot hold two nccl ranks, but DDP and FSDP2 also work in a group of one."""

    def as_if_among_others(model, world, config, **options):
        world = replace(world, size=2)
        world.barrier = lambda: None
        return distribute(model, world, config, **options)

    for name, module in list(sys.modules.items()):
        if name.endswith(".train") and hasattr(module, "distribute"):
            module.distribute = as_if_among_others
    dist.init_process_group(BACKENDS[DEVICE], store=dist.HashStore(), rank=0, world_size=1)
    return run_here(command)


@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_ranks_resume_exactly_over_nccl(trainer, sharding, tmp_path):
    flags = ["--sharding", sharding, "--precision", "auto", *["--nproc", 2] * (GPUS > 1)]
    run = run_here if GPUS > 1 else run_in_a_group_of_one
    train(trainer, tmp_path / "steady", *flags, run=run)
    assert_resumes_exactly(trainer, tmp_path / "steady", *flags, run=run)
