"""Sizes that are no square of whole patches, and other channels than RGB."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import mdt_latent
from gencore import UserError
from mdt_latent.commands import prepare
from mdt_latent.flags import Prepare
from mdt_latent.method.token_dropping import from_patches, to_patches


@pytest.fixture
def icons(tmp_path):
    (tmp_path / "icons").mkdir()
    for n in range(6):
        image = Image.new("RGBA", (18, 14))
        ImageDraw.Draw(image).regular_polygon((9, 7, 5), 3 + n, fill="white")
        image.save(tmp_path / "icons" / f"{n}.png")
    return tmp_path / "icons"


def test_patches_cover_any_size():
    x = torch.randn(2, 3, 7, 10)
    assert to_patches(x, 4).shape == (2, 6, 48)
    assert torch.equal(from_patches(to_patches(x, 4), 4, (7, 10)), x)


@pytest.mark.parametrize(
    "settings", [{"mode": "masked", "routes": []}, {"preset": "modern", "augment": True}]
)
def test_transparent_pictures_train_in_their_own_size(train, icons, settings):
    whole = mdt_latent.load(train("whole", data=icons, **settings))
    assert whole.generate(num=2).shape == (2, 4, 14, 18)
    kept = whole.generate(init_image=icons / "0.png", strength=0, pil=True)[0]
    assert np.abs(np.asarray(kept, int) - Image.open(icons / "0.png")).max() <= 1


def test_grey_pictures_go_through_an_rgb_autoencoder_at_any_size(train, photos, make_vae, tmp_path):
    for path in photos.glob("*/*.png"):
        Image.open(path).convert("L").save(path)
    codec, out = make_vae()[0], str(tmp_path / "shards")
    prepare(Prepare(data=str(photos), out=out, codec=codec, image_size="13x9", device="cpu"))
    for name, settings in {"a": {"data": photos, "image_size": "13x9"}, "b": {"data": out}}.items():
        model = mdt_latent.load(train(name, codec=codec, **settings))
        assert model.generate(decode=False).shape == (1, 4, 5, 7)
        assert model.generate(init_image=photos / "light day/0.png").shape == (1, 1, 9, 13)


def test_an_rgb_model_flattens_and_takes_the_shape_of_its_new_data(train, icons, photos, capsys):
    first = train("first", data=photos, image_size="8x16", num_classes=0)
    assert mdt_latent.load(train(data=icons, init_from=first)).generate().shape == (1, 3, 14, 18)
    assert "18 × 14 px, colour on a black ground; 0% of a picture" in capsys.readouterr().err
    with pytest.raises(UserError, match="--channels 4 is more"):
        train("refused", data=icons, init_from=first, channels=4)


def test_a_white_ground_stays_white_under_a_models_small_errors(train, tmp_path):
    (tmp_path / "discs").mkdir()
    for n in range(4):
        image = Image.new("RGB", (16, 16), "white")
        ImageDraw.Draw(image).circle((8, 8), 2 + n, (200, 90, 40))
        image.save(tmp_path / "discs" / f"{n}.png")
    model = mdt_latent.load(train(data=tmp_path / "discs"))
    latents = model.space.to_model(torch.tensor(np.array(image)).permute(2, 0, 1)[None], 3)
    assert model.decoded(latents - 0.1)[0, :, 0, 0].tolist() == [255] * 3
    assert model.decoded(latents + 0.001)[0, :, 8, 8].tolist() == [200, 90, 40]
