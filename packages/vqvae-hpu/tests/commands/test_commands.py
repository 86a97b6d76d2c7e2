"""Pictures, scores and tokens from a trained model."""

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import TINY, save_image

import vqvae_hpu
from gencore import UserError
from gencore.data import Cache, decode_image, square_image
from vqvae_hpu.commands import prepare
from vqvae_hpu.evaluate import evaluate
from vqvae_hpu.flags import Evaluate, Prepare, Reconstruct
from vqvae_hpu.reconstruct import reconstruct


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config = vqvae_hpu.Config.create(run_dir=tmp_path_factory.mktemp("model"), **TINY)
    return str(vqvae_hpu.train(config))


def read(folder):
    pixels = [square_image(decode_image(path), 16) for path in sorted(folder.iterdir())]
    return torch.tensor(np.stack(pixels)) / 127.5 - 1


def test_a_whole_image_of_any_size_is_coded_in_tiles(model, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(37, 70, 3), dtype=np.uint8)
    save_image(file := tmp_path / "odd.png", pixels)
    reconstruct(Reconstruct(model=model, data=str(file), out=str(tmp_path / "x.png"), whole=True))
    picture = np.asarray(Image.open(tmp_path / "x.png")).astype(int)
    assert picture.shape == (37 + 4, 5 * 72 + 2, 3)  # the original and four scales
    assert np.array_equal(picture[2:-2, 2:72], pixels)
    vqvae = vqvae_hpu.load(model)
    tile = torch.tensor(pixels[16:32, 32:48]).permute(2, 0, 1)[None] / 127.5 - 1
    expected = (vqvae.decode(*vqvae.encode(tile))[0].permute(1, 2, 0).numpy() + 1) * 127.5
    assert np.abs(picture[2:-2, -72:][16:32, 32:48] - expected).max() < 0.6
    with pytest.raises(UserError, match="being read"):
        reconstruct(Reconstruct(model=model, data=str(file), out=str(file)))


def test_scores_are_those_of_the_reconstructions(model, photos, capsys):
    scores = evaluate(Evaluate(model=model, data=str(photos), features="demo", batch_size=3))
    vqvae, images = vqvae_hpu.load(model), read(photos)
    tokens = vqvae.encode(images).image
    errors = ((vqvae.decode(tokens) - images) / 2).square().mean((1, 2, 3))
    assert scores["psnr"] == pytest.approx(-10 * errors.log10().mean().item(), abs=0.01)
    assert scores["codebook_usage"] == len(torch.cat(tokens, 1).unique()) / 64
    assert scores["codebook_usage_by_scale"] == [len(maps.unique()) / 64 for maps in tokens]
    assert scores["images"] == scores["sample_count"] == 8 and scores["fd_demo"] > 0
    assert "lpips" not in scores and "scores from vgg are left out" in capsys.readouterr().err
    with pytest.raises(UserError, match="LPIPS"):
        evaluate(Evaluate(model=model, data=str(photos), perceptual_net="vgg"))


def test_generate_reconstructs_bytes_floats_and_tokens_alike(model, photos):
    vqvae, images = vqvae_hpu.load(model), read(photos)
    tokens = vqvae.encode(images)
    expected = ((vqvae.decode(*tokens) + 1) / 2 * 255).round().byte()
    for given in (images, ((images + 1) * 127.5).round().byte(), tokens):
        assert torch.equal(vqvae.generate(given), expected)
    by_scale = vqvae.generate(images, by_scale=True)
    assert torch.equal(by_scale[:, -1], expected) and not torch.equal(by_scale[:, 0], expected)


def test_prepared_tokens_are_the_models(model, photos, tmp_path, train):
    prepare(Prepare(model=model, data=str(photos), out=str(tmp_path / "tokens")))
    expected = torch.cat(vqvae_hpu.load(model).encode(read(photos)).image, 1)
    assert np.array_equal(Cache(tmp_path / "tokens").rows("tokens", range(8)), expected)
    with pytest.raises(UserError, match="weights"):
        prepare(Prepare(model=str(train(seed=1)), data=str(photos), out=str(tmp_path / "tokens")))
    with pytest.raises(UserError, match="prepared tokens"):
        train("again", data=tmp_path / "tokens")


def test_a_model_with_masks_finds_its_data_again(train, imagenet_s, photos, tmp_path):
    model = str(train(data=imagenet_s, mask_mode="residual"))
    scores = evaluate(Evaluate(model=model, features="none", perceptual_net="none"))
    assert (scores["images"], scores["held_out"]) == (4, False) and scores["mask_codebook_usage"]
    reconstruct(Reconstruct(model=model, out=str(tmp_path / "pictures"), num=3))
    assert Image.open(tmp_path / "pictures" / "reconstructions.png").size == (
        6 * 66 + 2,
        3 * 66 + 2,
    )
    prepare(Prepare(model=model, data=str(imagenet_s), out=str(tmp_path / "tokens")))
    cache = Cache(tmp_path / "tokens")
    assert cache.rows("mask_tokens", range(8)).shape == (8, 30)
    assert cache.rows("label", range(4)).tolist() == [0, 0, 1, 1]
    with pytest.raises(UserError, match="has no masks"):
        evaluate(Evaluate(model=model, data=str(photos)))


def test_scores_say_whether_the_images_were_trained_on(train, tmp_path):
    for index, folder in enumerate(["all/train/a", "all/train/b", "all/val/a", "else"] * 2):
        save_image(tmp_path / folder / f"{index}.png", np.full((16, 16, 3), index))

    def is_held_out(model, folder):
        options = {"data": str(tmp_path / folder), "features": "none", "perceptual_net": "none"}
        return evaluate(Evaluate(model=str(model), **options))["held_out"]

    model = train(data=tmp_path / "all", max_steps=1)
    expected = {
        "all": True,
        "all/val": True,
        "else": True,
        "all/train": False,
        "all/train/a": False,
    }
    assert {folder: is_held_out(model, folder) for folder in expected} == expected
    assert not is_held_out(train("on val", data=tmp_path / "all/val", max_steps=1), "all/val")
