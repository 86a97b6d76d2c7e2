"""The outputs and checkpoints of TREAD and MaskDiT."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mdt_latent
from gencore import UserError
from gencore.runs import read_torch_file
from gencore_testing import relative_error, replay_case
from mdt_latent.commands import export
from mdt_latent.flags import Export
from mdt_latent.original.checkpoints import read_checkpoint

HERE = Path(__file__).parents[1]
FILES = {"tread": HERE / "checkpoints/step_000020.pt", "maskdit": HERE / "checkpoints/0000200.pt"}
HEADS = {"num_heads": 4, "decoder_num_heads": 2}
ON_SHARDS = {"data": HERE / "shards", "model.num_heads": 4, "model.decoder_num_heads": 2}


@pytest.mark.parametrize("case", sorted(HERE.glob("reference/*.json")), ids=lambda path: path.stem)
def test_case(case):
    replay_case(case)


def error_of(model, name):
    arrays = np.load(HERE / "checkpoints" / "expected.npz")
    inputs = (torch.tensor(arrays[key]) for key in ("x", "sigma", "labels"))
    return relative_error(mdt_latent.denoise(model, *inputs), arrays[name])


@pytest.mark.parametrize("kind", FILES)
def test_both_sets_of_weights_load(kind):
    model = mdt_latent.load(FILES[kind], **HEADS)
    assert error_of(model, f"{kind}_ema") < 1e-5
    model.load_state_dict(read_checkpoint(FILES[kind]).weights)
    assert error_of(model, f"{kind}_model") < 1e-5


def test_unknown_heads_are_asked_for():
    with pytest.raises(UserError, match="--num-heads and --decoder-num-heads"):
        mdt_latent.load(FILES["maskdit"])


@pytest.fixture
def plain_card(monkeypatch):
    """The card's picture takes sd-vae, and far longer than the export."""
    monkeypatch.setattr("mdt_latent.commands.checked_samples", lambda *_: None)


def test_the_card_of_an_originals_file_shows_samples(tmp_path):
    export(Export(model=str(FILES["tread"]), out=f"{tmp_path}/", **HEADS))
    assert "samples.png" in (tmp_path / "README.md").read_text()
    assert len(Image.open(tmp_path / "samples.png").getcolors(2**24)) > 1000


@pytest.mark.usefixtures("plain_card")
@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("format", ["safetensors", "original", "maskdit"])
def test_exports_compute_the_same_and_need_no_flags(kind, format, tmp_path):
    export(Export(model=str(FILES[kind]), out=str(tmp_path / "out"), format=format, **HEADS))
    assert error_of(mdt_latent.load(tmp_path / "out"), f"{kind}_ema") < 1e-5


@pytest.mark.usefixtures("plain_card")
@pytest.mark.parametrize(("kind", "entry"), [("tread", "ema_state_dict"), ("maskdit", "ema")])
def test_the_original_format_is_what_was_read(kind, entry, tmp_path):
    export(Export(model=str(FILES[kind]), out=str(tmp_path / "out"), format="original", **HEADS))
    ours, theirs = torch.load(tmp_path / "out"), read_torch_file(FILES[kind])
    assert list(ours[entry]) == list(theirs[entry]) and ours.get("step") == theirs.get("step")
    assert all(torch.equal(ours[entry][key], theirs[entry][key]) for key in ours[entry])


def test_variants_of_maskdits_files(tmp_path):
    weights = {f"_orig_mod.{k}": v for k, v in read_torch_file(FILES["maskdit"])["ema"].items()}
    del weights["_orig_mod.model.mask_token"]
    for content in ({"ema": weights}, weights):
        torch.save(content, tmp_path / "a.pt")
        assert error_of(mdt_latent.load(tmp_path / "a.pt", **HEADS), "maskdit_ema") < 1e-5
    torch.save({"ema": weights | {"model.cls_token": torch.zeros(1)}}, tmp_path / "b.pt")
    with pytest.raises(UserError, match="cls_token"):
        mdt_latent.load(tmp_path / "b.pt", **HEADS)


def test_load_ckpt_takes_over_the_step_the_optimizer_and_the_average(train, tmp_path):
    (tmp_path / "run").mkdir()
    shutil.copy(FILES["tread"], tmp_path / "run" / "latest.pt")
    settings = {"load_ckpt": True, "lr": 0, "ema_decay": 1, "ema_warmup": False, **ON_SHARDS}
    settings |= {"optimizer": "adamw"}
    with pytest.raises(UserError, match="21 steps"):
        train(**settings)
    run = train(max_steps=22, betas=(0.9, 0.999999), **settings)
    assert json.loads((run / "metrics.jsonl").read_text())["step"] == 22
    assert error_of(mdt_latent.load(run), "tread_ema") < 1e-5

    from gencore.runs.checkpoints.format import read_part

    ours = read_part(run / "checkpoints" / "step-00000022", "updater")["state"]["4"]
    theirs = torch.load(FILES["tread"])["optimizer_state_dict"]["state"][5]
    assert ours["step"] == 22 and relative_error(ours["exp_avg_sq"], theirs["exp_avg_sq"]) < 0.01
    train(max_steps=23, betas=(0.9, 0.999999), **settings)  # from now on it resumes as any run


def test_init_from_maskdit_tunes_without_masking(train):
    run = train(init_from=FILES["maskdit"], mask_ratio=0, lr=0, **ON_SHARDS, ema_warmup=False)
    assert error_of(mdt_latent.load(run), "maskdit_ema") < 0.05
    assert "reconstruction" not in (run / "metrics.jsonl").read_text()


def test_a_typed_sigma_data_holds_for_a_file_that_records_none(train):
    run = train(init_from=FILES["tread"], sigma_data=0.15, max_steps=1, **ON_SHARDS)
    assert mdt_latent.load(run).space.sigma_data == 0.15
