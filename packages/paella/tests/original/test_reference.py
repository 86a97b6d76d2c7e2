"""The outputs, checkpoints and settings of the original code."""

from pathlib import Path

import numpy as np
import pytest
import torch

import paella
from gencore import UserError
from gencore_testing import relative_error, replay_case
from paella.commands import export
from paella.flags import Export

HERE = Path(__file__).parents[1]
MODEL, VQGAN = (str(HERE / "checkpoints" / name) for name in ("model.pt", "vqgan.model.ckpt"))


@pytest.mark.parametrize("case", sorted(HERE.glob("reference/*.json")), ids=lambda path: path.stem)
def test_case(case):
    replay_case(case)


def assert_is_the_original(model):
    example = {k: torch.tensor(v) for k, v in np.load(HERE / "checkpoints/example.npz").items()}
    logits = model(*(example[name] for name in ("tokens", "pooled", "r", "sequence")))
    assert relative_error(logits, example["logits"]) < 1e-4
    assert torch.equal(model.tokenizer().encode(example["images"]), example["tokens"])
    assert relative_error(model.tokenizer().decode(example["tokens"]), example["decoded"]) < 1e-4


def test_the_originals_files_load():
    assert_is_the_original(paella.load(MODEL, tokenizer=VQGAN))
    assert_is_the_original(paella.load(HERE / "checkpoints", tokenizer=VQGAN))


def test_an_export_carries_the_tokenizer_and_goes_back(tmp_path):
    export(Export(model=MODEL, tokenizer=VQGAN, out=str(tmp_path / "ours")))
    assert_is_the_original(paella.load(tmp_path / "ours"))
    export(Export(model=str(tmp_path / "ours"), out=str(tmp_path / "back"), format="original"))
    back, expected = torch.load(tmp_path / "back"), torch.load(MODEL)
    assert back.keys() == {name.removeprefix("module.") for name in expected}
    assert_is_the_original(paella.load(tmp_path / "back", tokenizer=VQGAN))


def test_missing_frozen_parts_are_asked_for():
    with pytest.raises(UserError, match="--tokenizer"):
        paella.load(MODEL).sample([None])
    with pytest.raises(UserError, match="--text-encoders"):
        paella.load(MODEL, tokenizer=VQGAN).sample(["a cat"])
    with pytest.raises(UserError, match=r"\(16, 16\), but these encoders give \(64, 64\)"):
        paella.load(MODEL, tokenizer=VQGAN, text_encoders=["demo"]).sample(["a cat"])
    assert paella.load(MODEL, tokenizer=VQGAN).sample([None], size=(8, 12)).shape == (1, 3, 16, 24)


def test_a_vqgan_file_may_hold_more_but_not_less(tmp_path):
    weights = torch.load(VQGAN)["state_dict"]
    torch.save({"state_dict": weights | {"loss.weight": torch.ones(1)}}, tmp_path / "more.ckpt")
    assert_is_the_original(paella.load(MODEL, tokenizer=str(tmp_path / "more.ckpt")))
    del weights["decoder.conv_out.bias"]
    torch.save({"state_dict": weights}, tmp_path / "less.ckpt")
    with pytest.raises(UserError, match=r"decoder\.conv_out\.bias is missing"):
        paella.load(MODEL, tokenizer=str(tmp_path / "less.ckpt"))


@pytest.mark.parametrize(("total", "finetune"), [(45, False), (200, False), (30, True)])
def test_the_schedule_is_torchs(total, finetune):
    optimizer = torch.optim.AdamW([torch.zeros(1, requires_grad=True)])
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        3e-4,
        total,
        pct_start=0.0 if finetune else 0.1,
        final_div_factor=1 / 25,
        anneal_strategy="linear",
    )
    for step in range(total):
        group = optimizer.param_groups[0]
        expected = (group["lr"], group["betas"][0])
        assert paella.one_cycle(step, total, finetune=finetune) == pytest.approx(expected)
        optimizer.step()
        schedule.step()


@pytest.mark.parametrize("total", [1, 5, 10])
def test_a_very_short_schedule_has_no_warm_up(total):
    assert paella.one_cycle(0, total).lr == 3e-4
    assert paella.one_cycle(total + 5, total) == pytest.approx((3e-4, 0.95))


def test_the_original_preset_is_the_script():
    config = paella.Config.create(preset="original")
    assert (config.max_steps, config.global_batch_size, config.workers) == (501_000, 16, 10)
    assert (config.lr, config.betas[1], config.eps, config.weight_decay) == (
        3e-4,
        0.999,
        1e-8,
        0.01,
    )
    assert (config.max_grad_norm, config.label_smoothing, config.text_dropout) == (5, 0.1, 0.1)
    assert (config.save_every, config.sample_every, config.keep_every) == (1000, 1000, 50_000)
    assert (config.image_size, config.text_length, config.precision) == (256, 77, "fp32")
    assert (config.data, config.source.image_column) == ("gigant/oldbookillustrations_2", "1600px")
    assert config.attend_to_padding and not (config.ema_decay or config.fast_init or config.cache)
    with torch.device("meta"):
        model = paella.DenoiseUNet(config.num_codebook_vectors, **vars(config.unet))
        assert model.sizes == paella.DenoiseUNet().sizes


def test_the_scripts_names_work_as_settings():
    names = {"total_steps": 9, "batch_size": 3, "accum_grad": 2, "devices": [2, 3], "model": "UNet"}
    config = paella.Config.create(**names, log_period=7, run_name="x", dataset_path="shards")
    assert (config.max_steps, config.global_batch_size, config.nproc) == (9, 12, 2)
    assert (config.save_every, config.sample_every, config.run_dir) == (7, 7, "runs/x")
