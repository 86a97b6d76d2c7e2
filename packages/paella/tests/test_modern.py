"""The preset `modern`, its tokenizer, and data without captions."""

import json
import shutil
from dataclasses import asdict

import pytest
import torch
import torch.nn.functional as F

import paella
from gencore import UserError
from gencore.settings import read_yaml, updated
from paella.commands import prepare
from paella.data.patches import PatchCodebook, SmoothPatchCodebook
from paella.evaluate import evaluate
from paella.flags import Evaluate, Prepare
from paella.migrations import upgraded_model_config


def test_smooth_patches_are_the_same_tokens_and_nearer_to_unseen_images():
    torch.manual_seed(0)
    images = F.interpolate(torch.rand(264, 3, 4, 4), 32, mode="bicubic").clamp(0, 1)
    tokens, errors = [], []
    for codebook in (PatchCodebook(32, 4), SmoothPatchCodebook(32, 4)):
        codebook.fit(images[8:])
        tokens.append(codebook.encode(images[:8]))
        errors.append(F.mse_loss(codebook.decode(tokens[-1]), images[:8]))
    assert torch.equal(*tokens) and errors[1] < 0.8 * errors[0]


def test_modern_learns_cools_down_and_resumes_exactly(train, photos):
    settings = {"preset": "modern", "data": photos, "text_encoders": ["demo"], "val_share": 0}
    run = train(max_steps=30, save_every=15, **settings)
    rows = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    assert rows[-1]["loss"] < 0.7 * rows[0]["loss"]
    assert rows[-1]["lr"] == pytest.approx(rows[10]["lr"] / 20)
    steady = paella.load(run).generate("a red circle")
    shutil.rmtree(run / "checkpoints" / "step-00000030")
    (run / "model.safetensors").unlink()
    again = paella.load(train(max_steps=30, save_every=15, **settings))
    assert torch.equal(again.generate("a red circle"), steady)


def test_each_size_is_a_larger_network():
    config, counts = paella.Config.create(data="x", time_budget="1h"), []
    for rung, _ in [({}, 0), *config.LADDER]:
        with torch.device("meta"):
            model = paella.DenoiseUNet(512, **asdict(updated(config, rung).resolved().unet))
        counts.append(sum(p.numel() for p in model.parameters()))
    assert len(counts) > 2 and counts == sorted(set(counts))
    assert config.larger_sizes() == config.LADDER[:1]  # on patches
    assert updated(config, {"tokenizer": "rudalle"}).larger_sizes() == config.LADDER


def test_a_folder_without_captions_trains_unconditionally(train, photos, tmp_path, capsys):
    for caption in photos.glob("*.txt"):
        caption.unlink()
    for steps in (2, 3):  # the preset's text encoders are never loaded
        run = train(preset="small", data=photos, max_steps=steps, sample_every=2)
    assert "no captions, so the model is unconditional" in capsys.readouterr().err
    model = paella.load(run)
    assert model.generate(num=2).shape == (2, 3, 16, 16)
    with pytest.raises(UserError, match="without captions"):
        model.generate("a cat")
    assert evaluate(Evaluate(model=str(run), features="demo", copies=False))["sample_count"] == 6

    sizes = {"image_size": 16, "num_codebook_vectors": 16}
    prepare(Prepare(data=str(photos), out=str(tmp_path / "cache"), **sizes))
    assert paella.load(train("cached", preset="small", data=tmp_path / "cache")).is_unconditional


def test_many_epochs_turn_on_dropout(train, photos):
    settings = {"preset": "modern", "data": photos, "text_encoders": ["demo"], "val_share": 0}
    settings |= {"max_steps": 3, "global_batch_size": 202}
    runs = [train("auto", **settings), train("off", dropout=0, **settings)]
    runs.append(train("few", **settings | {"global_batch_size": 4}))
    assert [read_yaml(run / "config.yaml")["dropout"] for run in runs] == [0.1, 0, 0]
    assert not torch.equal(*(paella.load(run).clf.weight for run in runs[:2]))


def test_a_setting_chooses_the_features_that_the_presets_name_once_did(train, photos):
    run = train(data=photos, eval_features="demo", max_steps=1)
    assert "fd_demo" in evaluate(Evaluate(model=str(run), num=4, copies=False))
    for preset in ("small", "modern", "original"):
        today = paella.Config.create(preset=preset, data=photos).eval_features
        assert upgraded_model_config({"preset": preset})["eval_features"] == today
    assert today == "inception"
