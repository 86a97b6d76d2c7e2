"""Models serve each other through their exported files alone."""

import importlib
import os
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file
from trainers import ENV, TRAINERS, run, weights

BY_NAME = {trainer.name: trainer for trainer in TRAINERS}


@pytest.mark.xdist_group("together")
@pytest.mark.projects("vqvae-hpu", "paella")
def test_paella_trains_on_a_tokenizer_from_vqvae_hpu(tmp_path):
    vqvae, paella = BY_NAME["vqvae-hpu"], BY_NAME["paella"]
    first, exported, second = (tmp_path / name for name in ("first", "tokenizer", "second"))
    run(vqvae.training(first, "--single-scale", "--max-steps", 4))
    run(vqvae.command("export", first, "--format", "diffusers", "--out", exported))
    codebook = weights(first)["quantize.embedding.weight"]
    tokenizer = load_file(exported / "diffusion_pytorch_model.safetensors")
    assert np.array_equal(tokenizer["quantize.embedding.weight"], codebook)
    pixels = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "in.png")
    images = torch.tensor(pixels).permute(2, 0, 1)[None]
    expected = importlib.import_module("vqvae_hpu").load(first).generate(images)[0].permute(1, 2, 0)
    shutil.rmtree(first)

    # Found before the installed package, so that any import of it fails.
    (tmp_path / "hiding").mkdir()
    (tmp_path / "hiding" / "vqvae_hpu.py").write_text("raise ModuleNotFoundError('not installed')")
    paths = [str(tmp_path / "hiding"), *filter(None, [ENV.get("PYTHONPATH")])]
    env = {**ENV, "PYTHONPATH": os.pathsep.join(paths)}
    assert "not installed" in run(vqvae.command("train", "--help"), status=1, env=env).stderr

    flags = ["--tokenizer", exported, "--num-codebook-vectors", len(codebook), "--max-steps", 2]
    run(paella.training(second, *flags), env=env)
    saved = weights(second)
    assert all(np.array_equal(saved[f"tokenizer.model.{k}"], v) for k, v in tokenizer.items())

    shutil.rmtree(exported)
    picture = tmp_path / "x.png"
    edit = ["--init-image", tmp_path / "in.png", "--strength", 0]
    run(paella.command("sample", second, *edit, "--out", picture), env=env)
    # With no strength, an edit is the tokenizer's own reconstruction.
    assert np.abs(np.asarray(Image.open(picture), int) - expected.numpy()).max() < 1.5


@pytest.mark.parametrize("kind", ["--continuous", "--single-scale"])
@pytest.mark.projects("vqvae-hpu", "mdt-latent")
def test_mdt_latent_keeps_an_autoencoder_from_vqvae_hpu(kind, call, tmp_path):
    vqvae, mdt = BY_NAME["vqvae-hpu"], BY_NAME["mdt-latent"]
    first, exported, second = (tmp_path / name for name in ("first", "codec", "second"))
    call(vqvae.training(first, kind, "--max-steps", 2))
    call(vqvae.command("export", first, "--format", "diffusers", "--out", exported))
    flags = ["--codec", exported, "--image-size", 32, "--model.patch-size", 2, "--max-steps", 2]
    assert "trained at 16 px, and this run uses 32" in call(mdt.training(second, *flags)).err
    shutil.rmtree(exported)

    # With no strength, an edit is the autoencoder's own reconstruction.
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "in.png")
    edit = ["--init-image", tmp_path / "in.png", "--strength", 0]
    call(mdt.command("sample", second, *edit, "--out", tmp_path / "x.png"))
    model = importlib.import_module("vqvae_hpu").load(first, image_size=32)
    images = torch.tensor(pixels).permute(2, 0, 1)[None] / 127.5 - 1
    expected = 127.5 * (model.decode(*model.encode(images))[0].permute(1, 2, 0) + 1)
    assert np.abs(np.asarray(Image.open(tmp_path / "x.png")) - expected.numpy()).max() < 1.5


@pytest.mark.projects("prior", "mdt-latent")
def test_the_priors_and_the_decoders_presets_share_their_image_encoders(call, tmp_path):
    prior, mdt = BY_NAME["prior"], BY_NAME["mdt-latent"]
    small = importlib.import_module("prior.presets").SMALL_IMAGE_ENCODER
    assert importlib.import_module("mdt_latent.presets").ENCODERS["image-embedding"] == small
    call(prior.training(tmp_path / "prior", "--max-steps", 1))
    call(mdt.training(tmp_path / "decoder", "--condition", "image-embedding", "--max-steps", 1))
    array = tmp_path / "x.npy"
    call(
        prior.command(
            "sample", tmp_path / "prior", *prior.flags("sample"), "--num", 3, "--out", array
        )
    )
    drawing = ["--embeddings", array, "--num", 2, "--out", tmp_path / "pictures"]
    assert "warning" not in call(mdt.command("sample", tmp_path / "decoder", *drawing)).err
    assert len(list(tmp_path.glob("pictures/*.png"))) == 6
