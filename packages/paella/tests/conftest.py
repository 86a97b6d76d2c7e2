import sys
from pathlib import Path

import pytest

import paella
from gencore.demo import Scenes

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))

TINY = {
    "preset": "demo",
    "unet": {"c_hidden": 32, "down_levels": (1, 1), "up_levels": (1, 1)},
    "image_size": 16,
    "num_codebook_vectors": 16,
    "sampling.steps": 3,
    "max_steps": 3,
    "global_batch_size": 4,
    "sample_every": 0,
    "log_every": 1,
    "device": "cpu",
}


@pytest.fixture
def train(tmp_path):
    """Train a tiny model; returns its run folder."""

    def train(name="run", **settings):
        return paella.train(paella.Config.create(run_dir=tmp_path / name, **TINY | settings))

    return train


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    return paella.train(paella.Config.create(run_dir=tmp_path_factory.mktemp("run"), **TINY))


@pytest.fixture
def photos(tmp_path):
    """Six pictures, some of them oblong, with ordinary and with awkward captions."""
    captions = ["a red circle", "", "word " * 5000, "赤い丸 🔴", "<b>x</b> $(date)", "two\nlines"]
    folder = tmp_path / "photos"
    folder.mkdir()
    for index, caption in enumerate(captions):
        Scenes()[index].image().resize((32 + 8 * index, 32)).save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text(caption, encoding="utf-8")
    return folder
