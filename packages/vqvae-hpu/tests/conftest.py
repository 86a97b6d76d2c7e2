import sys
from pathlib import Path

import numpy as np
import pytest
from tiny import TINY, save_image

import vqvae_hpu

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))


@pytest.fixture
def train(tmp_path):
    """Train a tiny tokenizer; returns its run folder."""

    def train(name="run", **settings):
        return vqvae_hpu.train(vqvae_hpu.Config.create(run_dir=tmp_path / name, **TINY | settings))

    return train


@pytest.fixture
def photos(tmp_path):
    for index in range(8):
        pixels = np.random.default_rng(index).integers(256, size=(20, 30, 3))
        save_image(tmp_path / "photos" / f"{index}.png", pixels)
    return tmp_path / "photos"


@pytest.fixture
def imagenet_s(tmp_path):
    """Each image is white exactly where its mask has a region."""
    root = tmp_path / "ImageNetS"
    for split in ("train-semi", "validation"):
        for index in range(4):
            pixels = np.zeros((36, 48, 3), np.uint8)
            pixels[8:24, 6 * index : 6 * index + 16] = 255
            save_image(root / split / f"n0{index % 2}" / f"{index}.JPEG", pixels)
            save_image(
                root / f"{split}-segmentation" / f"n0{index % 2}" / f"{index}.png", pixels // 50
            )
    return root


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch, tmp_path):
    def refuse(url, *_, **__):
        raise OSError("no network")

    monkeypatch.setattr("torch.hub.download_url_to_file", refuse)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
