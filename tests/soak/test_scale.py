"""Ten times the samples, shards or steps, and input past the limits."""

import io
import os
import resource
import subprocess
import tarfile
import time

import pytest
from PIL import Image
from trainers import ENV, TRAINERS, refused

PRIOR = next(trainer for trainer in TRAINERS if trainer.name == "prior")


def measure(run_dir, *flags):
    """Seconds and peak megabytes of a training command."""
    command = PRIOR.training(run_dir, "--preset", "demo", "--save-every", 100, *flags)
    start = time.monotonic()
    process = subprocess.Popen(list(map(str, command)), env=ENV, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    assert status == 0
    return round(time.monotonic() - start, 1), usage.ru_maxrss // 1024


def write_shard(path, count):
    Image.new("RGB", (32, 32), "red").save(picture := io.BytesIO(), "PNG")
    with tarfile.open(path, "w") as tar:
        for index in range(count):
            for suffix, raw in (("png", picture.getvalue()), ("txt", b"red")):
                info = tarfile.TarInfo(f"{index}.{suffix}")
                info.size = len(raw)
                tar.addfile(info, io.BytesIO(raw))
    return path


def test_ten_times_the_steps(tmp_path):
    few, many = (measure(tmp_path / str(n), "--max-steps", n) for n in (300, 3000))
    resumed = [measure(tmp_path / str(n), "--max-steps", n + 1) for n in (300, 3000)]
    print(f"\n300 and 3,000 steps (s, MB): {few}, {many}; resuming them: {resumed}")
    assert many[1] < few[1] + 30


def test_ten_times_the_samples(tmp_path):
    shards = [write_shard(tmp_path / f"{count}.tar", count) for count in (5000, 50_000)]
    few, many = (measure(path.with_suffix(""), "--data", path) for path in shards)
    print(f"\n5,000 and 50,000 indexed samples (s, MB): {few}, {many}")
    assert many[1] < few[1] + 50


def test_ten_times_the_shards(tmp_path):
    shard = write_shard(tmp_path / "one.tar", 2000)
    patterns = {n: f"pipe:cat {shard} # {{000001..{n:06d}}}" for n in (53_427, 534_275)}
    few, many = (
        measure(tmp_path / str(n), "--data", data, "--max-steps", 1) for n, data in patterns.items()
    )
    print(f"\nOne step from 53,427 and 534,275 streamed shards (s, MB): {few}, {many}")
    assert many[1] < few[1] + 150  # the list of addresses


ALIASES = "a0: &a0 [1, 1]\n" + "".join(
    f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60)
)


@pytest.mark.parametrize(
    ("flag", "content", "phrase"),
    [
        ("--config", ALIASES, "limits"),
        ("--config", "a: " + "[" * 100_000, "limits"),
        ("--config", "# " + "x" * 2**21, "1 MiB"),
        ("--data", "pipe:cat {0..99999999999}.tar", "2,000,000"),
    ],
    ids=["aliases", "nesting", "size", "shards"],
)
def test_past_a_limit_is_refused_under_a_memory_cap(tmp_path, flag, content, phrase):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))

    if flag == "--config":
        (tmp_path / "config.yaml").write_text(content)
        content = tmp_path / "config.yaml"
    refused(PRIOR.training(tmp_path / "run", flag, content), phrase, preexec_fn=cap)
