"""`--init-image`, `--strength` and `--mask` mean the same wherever a model draws images."""

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def edit(trainer, finished, call, tmp_path):
    def edit(*flags, out="x.png", status=0):
        flags = [*trainer.flags("edit"), "--init-image", tmp_path / "in.png", *flags]
        said = call(trainer.command("sample", finished, *flags, "--out", tmp_path / out), status)
        return said.err if status else tmp_path / out

    return edit


def pixels(path):
    return np.asarray(Image.open(path)).astype(int)


@pytest.mark.parametrize("size", [(16, 16), (50, 37)])
def test_outside_the_mask_the_saved_picture_is_the_input(edit, size, tmp_path):
    given = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    white = np.zeros(size, bool)
    white[3:11, 5:14] = True
    Image.fromarray(given).save(tmp_path / "in.png")
    Image.fromarray(white).save(tmp_path / "mask.png")
    masked = ["--mask", tmp_path / "mask.png"]
    folder = edit(*masked, "--num", 2, "--strength", 0.5, out="folder")
    results = [pixels(path) for path in (edit(*masked), *folder.glob("*.png"))]
    assert len(results) == 3
    for result in results:
        assert np.array_equal(result[~white], given[~white])
        assert (result[white] != given[white]).mean() > 0.9


def test_less_strength_stays_nearer_to_the_input(edit, trainer, tmp_path):
    Image.new("RGB", (16, 16), "white").save(tmp_path / "in.png")
    for sampler in trainer.flags("samplers") or [None]:
        flags = ["--steps", 6, *(["--sampler", sampler] if sampler else [])]
        none, some, whole = (
            (255 - pixels(edit(*flags, "--strength", strength))).mean() for strength in (0, 0.2, 1)
        )
        assert none <= some < whole, sampler


def test_bad_edits_are_refused_and_the_input_is_kept(edit, tmp_path):
    assert "in.png" in edit(status=2)
    Image.new("RGB", (16, 16), "red").save(tmp_path / "in.png")
    for size, phrase in (((16, 16), "no white area"), ((16, 32), "shape")):
        Image.new("L", size).save(tmp_path / "mask.png")
        assert phrase in edit("--mask", tmp_path / "mask.png", status=2)
    assert "being read" in edit(out="in.png", status=2)
