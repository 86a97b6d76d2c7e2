import json
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from source_files import picture

from gencore.data import (
    BadSample,
    DataOptions,
    ImageTransform,
    Sample,
    decode_image,
    open_source,
    square_image,
)

UNTIDY = Path(__file__).parents[1] / "fixtures" / "untidy"


def test_an_untidy_folder_reads_as_a_viewer_shows_it():
    expected = json.loads((UNTIDY / "expected.json").read_text("utf-8"))
    source = open_source(str(UNTIDY / "folder"), need=("image", "caption"))
    keys = [source.key(index) for index in range(len(source))]
    assert keys == sorted([*expected["usable"], *expected["skipped"]])
    for index, key in enumerate(keys):
        if key in expected["skipped"]:
            with pytest.raises(BadSample):
                source[index].image()
            continue
        want, pixels = expected["usable"][key], np.asarray(source[index].image())
        assert source[index].captions == (want["caption"],)
        top, bottom = np.array_split(pixels, 2)
        assert (top.mean(), bottom.mean()) == pytest.approx((want["top"], want["bottom"]), abs=8)


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    png = picture()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    with pytest.raises(BadSample, match="128,000,000 pixels"):
        decode_image(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])


def test_a_jpeg_shrinks_while_decoding_but_not_below_min_side():
    assert decode_image(picture(size=(800, 400), format="JPEG"), 90).size == (200, 100)


@pytest.mark.parametrize("shape", [(37, 91), (90, 41), (5, 5)])
def test_the_centre_crop_is_torchvisions(shape):
    functional = pytest.importorskip("torchvision.transforms.functional")
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
    resized = functional.resize(image, 16, functional.InterpolationMode.BICUBIC)
    expected = functional.pil_to_tensor(functional.center_crop(resized, 16)).numpy()
    np.testing.assert_array_equal(square_image(image, 16), expected)


def test_a_thin_strip_is_not_scaled_whole():
    assert (square_image(Image.new("RGB", (1_000_000, 1), "white"), 256) == 255).all()


@pytest.mark.parametrize(
    ("random_crop", "flip", "corners"),
    [(False, False, {1}), (False, True, {1, 4}), (True, False, {0, 1, 2})],
)
def test_the_transform_draws_crops_flips_and_captions(random_crop, flip, corners):
    ramp = Image.fromarray(np.tile(np.arange(6, dtype=np.uint8), (4, 1))).convert("RGB")
    sample = Sample("a", lambda _: ramp, captions=("x", "y"), label=3)
    transform = ImageTransform(4, random_crop, flip, captions=True, labels=True)
    items = [transform(sample, np.random.default_rng(seed)) for seed in range(30)]
    assert {item["image"][0, 0, 0] for item in items} == corners
    assert {(item["caption"], item["label"]) for item in items} == {("x", 3), ("y", 3)}


def test_the_options_import_nothing_heavy():
    code = "import sys; from gencore.data import DataOptions; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "numpy", "PIL"} & set(modules)


@pytest.mark.parametrize(("shape", "most"), [((61, 90), 2), ((400, 600), 12)])
def test_only_fast_images_differ_from_pillows_and_only_slightly(tmp_path, shape, most):
    coarse = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8))
    coarse.resize(shape[::-1]).save(tmp_path / "a.jpg", quality=95)
    exact, fast = (
        ImageTransform(32)(open_source(str(tmp_path), options)[0], None)["image"].astype(int)
        for options in (DataOptions(), DataOptions(fast_images=True))
    )
    np.testing.assert_array_equal(exact, square_image(Image.open(tmp_path / "a.jpg"), 32))
    assert np.abs(fast - exact).max() <= most
    assert open_source(str(tmp_path), DataOptions(fast_images=True))[0].image(8).height < shape[0]
