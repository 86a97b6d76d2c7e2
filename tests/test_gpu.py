"""Each package's real commands on CUDA. Skipped without a GPU."""

import math
import shutil

import pytest
import torch
from trainers import STEPS, metrics, run, same_bits, weights

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(not GPUS, reason="needs a CUDA device")


def train(trainer, run_dir, *flags):
    result = run(trainer.training(run_dir, "--device", "cuda", "--keep-last", 0, *flags))
    assert "× cuda" in result.stderr
    losses = [row["loss"] for row in metrics(run_dir)]
    assert len(losses) == STEPS and all(map(math.isfinite, losses))
    return losses


def assert_resumes_exactly(trainer, steady, *flags):
    """From a copy that has lost all but its first half."""
    broken = shutil.copytree(steady, steady.with_name("broken"))
    (broken / "model.safetensors").unlink()
    for checkpoint in broken.glob("checkpoints/step-*"):
        if int(checkpoint.name[5:]) > STEPS // 2:
            shutil.rmtree(checkpoint)
    train(trainer, broken, *flags)
    assert same_bits(weights(broken), weights(steady))


@pytest.fixture(scope="module")
def in_fp32(trainer, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("fp32") / "steady"
    return run_dir, train(trainer, run_dir, "--precision", "fp32")


def test_fp32_resumes_exactly_and_loads_on_the_cpu(trainer, in_fp32, tmp_path):
    assert_resumes_exactly(trainer, in_fp32[0], "--precision", "fp32")
    for device in ("cuda", "cpu"):
        run(trainer.command("eval", in_fp32[0], "--device", device, *trainer.flags("eval")))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32_and_resumes_exactly(trainer, in_fp32, precision, tmp_path):
    if precision == "bf16" and not torch.cuda.is_bf16_supported(False):
        pytest.skip("this GPU has no bfloat16")
    losses = train(trainer, tmp_path / "steady", "--precision", precision)
    assert losses[0] == pytest.approx(in_fp32[1][0], rel=0.05) and losses != in_fp32[1]
    assert metrics(tmp_path / "steady")[-1].get("skipped_updates", 0) < STEPS // 2
    assert_resumes_exactly(trainer, tmp_path / "steady", "--precision", precision)


def test_compiled_training_follows_eager(trainer, in_fp32, tmp_path):
    losses = train(trainer, tmp_path, "--precision", "fp32", "--compile")
    # Only roughly, since inductor draws its own dropout.
    assert sum(losses[:5]) == pytest.approx(sum(in_fp32[1][:5]), rel=0.05)


@pytest.mark.skipif(GPUS < 2, reason="nccl needs two GPUs")
@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_two_gpus_resume_exactly_over_nccl(trainer, sharding, tmp_path):
    flags = ["--nproc", 2, "--sharding", sharding]
    train(trainer, tmp_path / "steady", *flags)
    assert_resumes_exactly(trainer, tmp_path / "steady", *flags)
