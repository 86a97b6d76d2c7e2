"""Sizes and helpers that the tests share."""

import json

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

TINY = {"preset": "demo", "device": "cpu", "image_size": 16, "global_batch_size": 4}
TINY |= {"max_steps": 4, "log_every": 1, "sample_every": 0, "val_samples": 6}
TINY |= {"model.ch": 32, "model.ch_mult": (1, 1, 1), "model.vocab_size": 64, "revive_every": 3}
TINY |= {"disc_start": 2, "disc_ndf": 8, "disc_num_layers": 1}
SHAPE = {"ch": 32, "ch_mult": (1, 1), "num_res_blocks": 1, "vocab_size": 32, "z_channels": 4}
SHAPE |= {"v_patch_nums": (1, 2, 4, 8)}


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels, np.uint8)).save(path, **options)


def metrics(run_dir):
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def weights(run_dir):
    return load_file(run_dir / "model.safetensors")


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
