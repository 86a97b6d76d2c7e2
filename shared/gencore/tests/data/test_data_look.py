"""What the look at a set's pictures decides, and what the model then sees."""

import io
import struct
import tarfile

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
import torch
from PIL import Image, ImageCms, ImageDraw
from PIL.PngImagePlugin import PngInfo

from gencore import UserError
from gencore.data import BadSample, DataOptions, ImageTransform, Look, open_source
from gencore.pictures import premultiplied, straight, to_uint8
from gencore.training import augment


def noise(seed=0, shape=(24, 32, 3)):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def opened(folder, **options):
    return open_source(str(folder), DataOptions(**options), quiet=True)


def seen(source, index=0, size=None, channels=None):
    look = source.look
    transform = ImageTransform(size or look.size, channels=channels or look.channels)
    return transform(source[index], None)["image"]


def icon(colour):
    image = Image.new("RGBA", (96, 96), (255, 0, 255, 0))  # a hidden colour, which must not show
    ImageDraw.Draw(image).ellipse((17, 17, 78, 78), colour)
    return image


KINDS = {
    "grey.png": (lambda: Image.fromarray(noise()[..., 0]), 1),
    "grey as colour.jpg": (lambda: Image.fromarray(noise()[..., 0]).convert("RGB"), 1),
    "grey as colour.webp": (lambda: Image.fromarray(noise()[..., 0]).convert("RGB"), 1),
    "opaque.png": (lambda: Image.fromarray(noise()).convert("RGBA"), 3),
    "print.jpg": (lambda: Image.fromarray(noise()).convert("CMYK"), 3),
    "print.tif": (lambda: Image.fromarray(noise()).convert("CMYK"), 3),
    "icon.png": (lambda: icon("white"), 4),
    "icon.tif": (lambda: icon("white"), 4),
    "grey icon.png": (lambda: icon("white").convert("LA"), 4),
    "palette.png": (lambda: icon("white").quantize(4), 4),
    "palette.gif": (lambda: icon("white"), 4),
}


@pytest.mark.parametrize("name", KINDS)
def test_channels_follow_what_the_pictures_show(tmp_path, name):
    make, channels = KINDS[name]
    make().save(tmp_path / name)
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as tar:  # which is read as a stream
        tar.add(tmp_path / name, f"0.{name[-4:].strip('.')}")
    assert opened(tmp_path / "a.tar.gz").look.channels == channels
    (tmp_path / "a.tar.gz").unlink()
    assert len(seen(opened(tmp_path))) == channels
    assert len(seen(opened(tmp_path, plain_images=True), size=8)) == 3


def test_one_coloured_picture_among_many_grey_ones_keeps_its_colour(tmp_path):
    for n in range(700):
        Image.fromarray(noise(n, (2, 2, 3) if n == 333 else (2, 2))).save(tmp_path / f"{n}.png")
    assert opened(tmp_path).look.channels == 3


@pytest.mark.parametrize(
    ("colours", "ground"), [(["white"], 0), (["black"], 255), (["white", "black"], 128)]
)
def test_the_ground_contrasts_with_the_icons(tmp_path, colours, ground):
    for colour in colours:
        icon(colour).save(tmp_path / f"{colour}.png")
    assert (seen(opened(tmp_path), channels=3)[:, 0, 0] == ground).all()


def test_transparency_survives_scaling_and_a_models_errors_without_a_fringe(tmp_path):
    icon("lime").save(tmp_path / "a.png")
    pixels = torch.from_numpy(seen(opened(tmp_path), size=20))[None]
    is_visible = pixels[0, 3] > 0
    assert ((pixels[0, 3] > 0) & (pixels[0, 3] < 255)).any()
    assert pixels[0, [0, 2]][:, is_visible].max() == 0
    learnt = premultiplied(pixels / 255)
    assert torch.equal(to_uint8(straight(learnt))[0][:, is_visible], pixels[0][:, is_visible])
    for error in (-0.05, 0.05):
        alpha = to_uint8(straight(learnt + error))[0, 3]
        assert (alpha[0, 0], alpha[10, 10]) == (0, 255)


@pytest.mark.parametrize(
    ("suffix", "dtype", "bands", "values"),
    [
        ("tif", "f4", 1, (300, 650, 1000, 1400)),
        ("tif", "f8", 3, (1e-6, 2e-6, 3e-6, 4e-6)),
        ("tif", "u2", 1, (30_000, 30_300, 30_600, 30_900)),
        ("tif", "u2", 3, (100, 1300, 2600, 4000)),
        ("tif", "i2", 1, (-1000, -300, 400, 1100)),
        ("tif", "i1", 1, (-100, -30, 40, 110)),
        ("tif", "u4", 1, (1e9, 2e9, 3e9, 4e9)),
        ("png", "u2", 1, (100, 1300, 2600, 4000)),
        ("png", "u2", 3, (100, 1300, 2600, 4000)),
    ],
)
def test_levels_stay_apart_by_one_range(tmp_path, suffix, dtype, bands, values):
    for n, value in enumerate(values):  # each alone would tell no range
        array, path = np.full((6, 8, bands), value, dtype).squeeze(), tmp_path / f"{n}.{suffix}"
        if suffix == "png":
            path.write_bytes(imagecodecs.png_encode(array))
        else:
            tifffile.imwrite(path, array, photometric="rgb" if bands == 3 else None, compression=5)
    source = opened(tmp_path)
    shown = np.array([seen(source, n).mean() for n in range(4)])
    low, high = source.look.rendering.levels
    assert np.diff(shown).min() > 70 and not source.look.is_photographic
    assert low + shown / 255 * (high - low) == pytest.approx(values, abs=(high - low) / 255)
    assert seen(opened(tmp_path, levels=(values[1], values[2])), 2).min() == 255


def test_a_code_for_no_data_does_not_squeeze_the_levels(tmp_path):
    heights = np.random.default_rng(0).uniform(200, 300, (32, 32)).astype("f4")
    heights[:8], heights[8] = -9999, np.nan
    tifffile.imwrite(tmp_path / "a.tif", heights)
    assert opened(tmp_path).look.rendering.levels == pytest.approx((200, 300), abs=2)


def swapped_profile():
    """sRGB with its red and blue exchanged, under another name."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    return profile.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))


def test_colour_profiles_and_gamma_are_applied_and_a_damaged_one_is_passed_over(tmp_path):
    red, profile, linear = Image.new("RGB", (8, 8), (200, 0, 0)), swapped_profile(), PngInfo()
    red.save(tmp_path / "0.png", icc_profile=profile)
    red.convert("RGBA").save(tmp_path / "1.webp", icc_profile=profile, lossless=True)
    tifffile.imwrite(tmp_path / "2.tif", np.asarray(red).astype("u2") * 257, iccprofile=profile)
    red.save(tmp_path / "3.png", icc_profile=b"damaged")
    linear.add(b"gAMA", struct.pack(">I", 100_000))
    red.save(tmp_path / "4.png", pnginfo=linear)
    shown = np.array([seen(opened(tmp_path), n)[:, 0, 0] for n in range(5)])
    expected = [[0, 0, 200]] * 3 + [[200, 0, 0], [228, 0, 0]]
    np.testing.assert_allclose(shown, expected, atol=2)
    assert seen(opened(tmp_path, plain_images=True), size=8)[:, 0, 0].tolist() == [200, 0, 0]


def test_heic_opens(tmp_path):
    pillow_heif.from_pillow(Image.new("RGB", (96, 64), "teal")).save(tmp_path / "IMG_1.HEIC")
    pixels = seen(opened(tmp_path))
    assert pixels.shape == (3, 64, 96)
    np.testing.assert_allclose(pixels[:, 9, 9], [0, 128, 128], atol=4)


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp", "a.tif", "deep.tif", "bands.tif"])
def test_no_part_of_a_file_is_dropped_unasked(tmp_path, name):
    first, second = (Image.fromarray(noise(seed)) for seed in (0, 1))
    if name == "deep.tif":
        tifffile.imwrite(tmp_path / name, noise(0, (5, 24, 32)).astype("u2"))
    elif name == "bands.tif":
        tifffile.imwrite(
            tmp_path / name, noise(0, (24, 32, 4)), photometric="rgb", extrasamples=[0]
        )
    else:
        first.save(tmp_path / name, save_all=True, append_images=[second])
    with pytest.raises(BadSample, match=r"frames|pages|4 bands") as error:
        seen(opened(tmp_path))
    assert "--source.first-picture" in str(error.value)
    assert seen(opened(tmp_path, first_picture=True)).shape[1:] == (24, 32)


def test_a_preview_inside_a_file_is_no_second_picture(tmp_path):
    image = Image.fromarray(noise())
    image.save(file := io.BytesIO(), "MPO", save_all=True, append_images=[image.reduce(2)])
    (tmp_path / "a.jpg").write_bytes(file.getvalue())
    with tifffile.TiffWriter(tmp_path / "b.tif") as tiff:
        tiff.write(noise())
        tiff.write(noise()[::2, ::2], subfiletype=1)
    assert [seen(opened(tmp_path), n).shape for n in (0, 1)] == [(3, 24, 32)] * 2


@pytest.mark.parametrize("saved_at", [16, 128])
def test_pixel_art_keeps_its_pixels_and_colours(tmp_path, saved_at):
    palette = noise(0, (4, 3))
    sprites = [palette[noise(n, (16, 16)) % 4] for n in range(3)]
    for n, sprite in enumerate(sprites):
        Image.fromarray(sprite).resize((saved_at,) * 2, 0).save(tmp_path / f"{n}.png")
    source = opened(tmp_path)
    assert source.look.size_near(32, 4) == 16 and not source.look.is_photographic
    assert np.array_equal(seen(source), sprites[0].transpose(2, 0, 1))
    assert np.array_equal(seen(source, size=32)[:, ::2, 1::2], seen(source))


@pytest.mark.parametrize(
    ("shapes", "side", "size", "cropped"),
    [
        ([(300, 400)], 112, "128x96", 0),
        ([(400, 300)] * 9 + [(300, 400)], 112, "96x128", 0.04),
        ([(28, 28)], 32, 28, 0),
        ([(30, 50)] * 30 + [(3, 5)], 128, "50x30", 0),
        ([(20, 2000)], 32, "320x3", 0.06),
    ],
)
def test_the_size_has_the_shape_that_keeps_most_and_enlarges_nothing(shapes, side, size, cropped):
    look = Look(shapes=tuple(shapes))
    assert look.size_near(side, 8) == size
    assert look.cropped(size) == pytest.approx(cropped, abs=0.01)


def test_a_large_jpeg_on_its_side_has_its_upright_size(tmp_path):
    image = Image.fromarray(noise()).resize((1001, 750))
    (exif := image.getexif())[0x0112] = 6
    image.save(tmp_path / "a.jpg", exif=exif)
    assert opened(tmp_path).look.size == "750x1001"


def test_channels_that_a_model_lacks_are_refused():
    assert [Look(own).channels_for("auto", 3) for own in (1, 3, 4)] == [1, 3, 3]
    with pytest.raises(UserError, match="Give --channels 1"):
        Look(3).channels_for("auto", 1)
    with pytest.raises(UserError, match="--channels 4 is more"):
        Look(4).channels_for(4, 3)


def test_augmentation_turns_a_wide_picture_without_shearing_it():
    y, x = torch.meshgrid(torch.arange(48) - 23.5, torch.arange(96) - 47.5, indexing="ij")
    torch.manual_seed(0)
    moved, labels = augment((x.hypot(y) < 12).float().expand(300, 1, -1, -1), 0.3)
    is_only_turned = (labels[:, 4].abs() > 0.5) & (labels[:, [2, 5, 6, 7, 8]] == 0).all(1)
    assert (
        is_only_turned.any()
        and (moved[is_only_turned, 0][:, (x.hypot(y) - 22).abs() < 8] == 0).all()
    )
