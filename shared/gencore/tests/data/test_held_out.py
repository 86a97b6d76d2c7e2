"""No held-out picture has a duplicate or a re-saved copy in training."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw

from gencore.data import ImageTransform, open_source, twins
from gencore.data.held_out import choose_share, seen_in_training

COPIES = {
    "exact": lambda file, to: shutil.copy(file, f"{to}.png"),
    "jpeg": lambda file, to: Image.open(file).save(f"{to}.jpg", quality=60),
    "larger": lambda file, to: Image.open(file).resize((50, 50)).save(f"{to}.webp"),
    "mirrored": lambda file, to: Image.open(file).transpose(0).save(f"{to}.png"),
}


def discs(folder, numbers):
    folder.mkdir(exist_ok=True)
    for number in numbers:
        rng = np.random.default_rng(number)
        back, colour = map(tuple, rng.integers(0, 256, (2, 3)).tolist())
        image = Image.new("RGB", (32, 32), back)
        ImageDraw.Draw(image).circle(rng.uniform(10, 22, 2).tolist(), rng.uniform(5, 9), colour)
        image.save(folder / f"{number:03d}.png")
    return folder


def share_of(folder, share=None):
    return choose_share(open_source(str(folder)), ImageTransform(8), share, 256, by_name=False)


def test_two_hundred_pictures_hold_out_enough_and_a_given_share_is_exact(tmp_path):
    assert [*map(len, share_of(discs(tmp_path, range(200))))] == [20, 20]
    assert [*map(len, share_of(tmp_path, 0.03))] == [6, 6]


@pytest.mark.parametrize(("kind", "most"), [*((kind, 10_000) for kind in COPIES), ("exact", 150)])
def test_copies_leave_training_together(tmp_path, monkeypatch, kind, most):
    monkeypatch.setattr(twins, "_MOST_COMPARED", most)
    for file in sorted(discs(tmp_path, range(100)).iterdir()):
        COPIES[kind](file, tmp_path / f"again {file.stem}")
    measured, left_out = share_of(tmp_path)
    numbers = [key.partition(".")[0][-3:] for key in left_out]
    assert len(measured) == 20 and len(left_out) == 40
    assert all(numbers.count(number) == 2 for number in numbers)


def test_copies_in_a_held_out_split_are_found(tmp_path):
    training, held_out = discs(tmp_path / "a", range(30)), discs(tmp_path / "b", range(30, 36))
    COPIES["jpeg"](training / "007.png", held_out / "new")
    sources = (open_source(str(folder)) for folder in (held_out, training))
    looked_at, seen = seen_in_training(*sources, ImageTransform(8), 256)
    assert (len(looked_at), seen) == (7, ["new.jpg"])
