import io
import json
import sys
import tarfile
from pathlib import Path

import pytest

import prior
from gencore.demo import Scenes

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))


@pytest.fixture
def train(tmp_path):
    """Train a tiny prior with the weight-free encoders; returns its run folder."""

    def train(name="run", **settings):
        tiny = {"preset": "demo", "max_steps": 4, "global_batch_size": 8, "sample_every": 0}
        tiny |= {"log_every": 1, "device": "cpu"}
        tiny |= {} if "init_from" in settings else {"model.hidden_dim": 16}
        return prior.train(prior.Config.create(run_dir=tmp_path / name, **tiny | settings))

    return train


@pytest.fixture
def shard(tmp_path):
    """Twelve scenes: four too small, two watermarked, one with a null score, five fine."""
    good = {"original_width": 600, "original_height": 512, "pwatermark": 0.1}
    flaws = [{"original_height": 100}] * 4 + [{"pwatermark": 0.9}] * 2 + [{"pwatermark": None}]
    path, scenes = tmp_path / "00000.tar", Scenes()
    with tarfile.open(path, "w") as tar:
        for index, flaw in enumerate(flaws + [{}] * 5):
            scenes[index].image().save(image := io.BytesIO(), "PNG")
            members = {"png": image.getvalue(), "txt": scenes[index].captions[0].encode()}
            for suffix, content in {**members, "json": json.dumps(good | flaw).encode()}.items():
                info = tarfile.TarInfo(f"{index:05d}.{suffix}")
                info.size = len(content)
                tar.addfile(info, io.BytesIO(content))
    return path
