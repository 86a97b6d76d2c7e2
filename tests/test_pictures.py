"""By default a model sees what its user sees, and its samples are of the same kind."""

import importlib

import numpy as np
import pytest
import torch
import yaml
from PIL import Image, ImageDraw
from trainers import TRAINERS

DRAWING = [trainer for trainer in TRAINERS if trainer.name != "prior"]
ANY_SHAPE = ("mdt-latent", "seqaware-ddpm")
pytestmark = pytest.mark.parametrize("package", DRAWING, ids=lambda trainer: trainer.name)


def saved(folder, pictures, suffix="png"):
    folder.mkdir()
    for number, picture in enumerate(pictures):
        picture.save(folder / f"{number}.{suffix}")
    return folder


def trained(package, call, data, *flags, status=0):
    """The tiny preset modern, at whatever size it chooses."""
    tiny = package.flags("train_modern")
    del tiny[(place := tiny.index("--image-size")) : place + 2]
    flags = [*tiny, "--max-steps", 2, "--global-batch-size", 2, *flags]
    run_dir = data.with_name("run")
    command = package.command("train", "--preset", "modern", "--data", data, "--run-dir", run_dir)
    return run_dir, call([*command, *flags], status).err


def drawn(package, run_dir):
    model = importlib.import_module(package.module).load(run_dir)
    if package.name != "vqvae-hpu":
        return model, model.generate()[0]

    return model, model.generate(torch.zeros(1, 1, model.image_size, model.image_size))[0]


def test_small_grey_measurements_give_grey_samples_and_a_recorded_range(package, call, tmp_path):
    values = np.random.default_rng(0).uniform(300, 1400, (8, 12, 12)).astype("f4")
    data = saved(tmp_path / "scans", map(Image.fromarray, values), "tif")
    run_dir, said = trained(package, call, data)
    model, image = drawn(package, run_dir)
    assert image.shape == (1, 12, 12) and "The model sees 12 × 12 px, grey" in said
    assert model.rendering.levels == (values.min(), values.max())
    assert not yaml.safe_load((run_dir / "config.yaml").read_text()).get("random_flip")
    assert "after step 2" in trained(package, call, data, "--max-steps", 3)[1]


def test_wide_white_icons_keep_their_shape_and_transparency_or_ask(package, call, tmp_path):
    icons = [Image.new("RGBA", (30, 13)) for _ in range(8)]
    for number, icon in enumerate(icons):
        ImageDraw.Draw(icon).regular_polygon((15, 6, 5), 3 + number, fill="white")
    data = saved(tmp_path / "icons", icons)
    if package.name not in ANY_SHAPE:
        assert "cut off 57% of these pictures" in trained(package, call, data, status=2)[1]
        run_dir, said = trained(package, call, data, "--source.allow-crop")
        assert "on a black ground" in said and drawn(package, run_dir)[1].shape == (3, 12, 12)
        return
    run_dir, _ = trained(package, call, data)
    assert 'class="clear"' in (run_dir / "report.html").read_text()
    flags = ["--init-image", data / "0.png", "--strength", 0, "--out", tmp_path / "kept.png"]
    call(package.command("sample", run_dir, *flags))
    kept = np.asarray(Image.open(tmp_path / "kept.png"), int)
    assert kept.shape == (13, 30, 4) and np.abs(kept - icons[0]).max() <= 1
    refusal = call(package.command("sample", run_dir, "--num", 1, "--out", tmp_path / "x.jpg"), 2)
    assert "transparency" in refusal.err
