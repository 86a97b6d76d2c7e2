"""A tokenizer trained by vqvae-hpu serves paella, through its exported files alone."""

import os
import shutil

import numpy as np
import pytest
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
    run(paella.command("sample", second, *paella.flags("sample"), "--out", picture), env=env)
    assert np.asarray(Image.open(picture)).std() > 0
