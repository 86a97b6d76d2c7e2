import io
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mdt_latent

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))

TINY = {"model.hidden_size": 16, "model.depth": 3, "model.num_heads": 2, "model.patch_size": 4}
TINY |= {"model.decoder_hidden_size": 8, "model.decoder_num_heads": 2, "eval.num_steps": 2}
TINY |= {"preset": "demo", "max_steps": 3, "global_batch_size": 4, "sample_every": 0}
TINY |= {"log_every": 1, "device": "cpu", "eval.num_samples": 6, "warmup_steps": 0}
TINY |= {"eval.cfg_scales": [None, 2]}


@pytest.fixture
def train(tmp_path):
    """Train a tiny model; returns its run folder."""

    def train(name="run", **settings):
        has_sizes = settings.keys() & {"init_from", "load_ckpt"}
        tiny = {k: v for k, v in TINY.items() if not (has_sizes and k.startswith("model."))}
        config = mdt_latent.Config.create(run_dir=tmp_path / name, **tiny | settings)
        return mdt_latent.train(config)

    return train


@pytest.fixture
def write_shard(tmp_path):
    """Write samples, each a mapping from suffix to bytes, as a tar in the folder `shards`."""

    def write(samples, name="a.tar"):
        path = tmp_path / "shards" / name
        path.parent.mkdir(exist_ok=True)
        with tarfile.open(path, "w:gz" if name.endswith("gz") else "w") as tar:
            for index, members in enumerate(samples):
                for suffix, content in members.items():
                    info = tarfile.TarInfo(f"{index:07d}.{suffix}")
                    info.size = len(content)
                    tar.addfile(info, io.BytesIO(content))
        return path.parent

    return write


@pytest.fixture
def photos(tmp_path):
    """Ten dark pictures and ten light ones, in a folder for each class."""
    generators = np.random.default_rng(0)
    for name, level in (("dark_night", 0), ("light day", 190)):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for index in range(10):
            pixels = generators.integers(level, level + 60, (20, 26, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(tmp_path / "photos" / name / f"{index}.png")
    return tmp_path / "photos"


@pytest.fixture
def make_vae(tmp_path):
    """A random AutoencoderKL that halves the side, saved as diffusers does."""
    from diffusers import AutoencoderKL

    def make(name="vae", seed=0, **settings):
        torch.manual_seed(seed)
        vae = AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2,
            up_block_types=["UpDecoderBlock2D"] * 2,
            block_out_channels=[8, 8],
            norm_num_groups=2,
            **settings,
        )
        vae.save_pretrained(tmp_path / name)
        return str(tmp_path / name), vae.eval().requires_grad_(False)

    return make
