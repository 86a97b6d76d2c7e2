"""The outputs and checkpoints of the original code."""

from pathlib import Path

import numpy as np
import pytest
import torch

import prior
from gencore import UserError
from gencore_testing import relative_error, replay_case
from prior.commands import export
from prior.flags import Export

HERE = Path(__file__).parents[1]
CHECKPOINT = HERE / "checkpoints" / "prior_v1.pt"


@pytest.mark.parametrize("case", sorted(HERE.glob("reference/*.json")), ids=lambda path: path.stem)
def test_case(case):
    replay_case(case)


def error_of(model):
    arrays = np.load(HERE / "checkpoints" / "expected.npz")
    output = model(*(torch.tensor(arrays[name]) for name in ("x", "t", "text")))
    return relative_error(output, arrays["ema_output"])


@pytest.mark.parametrize(("name", "limit"), [("prior_v1.pt", 2e-4), ("prior_v1_ema_fp16.pt", 2e-3)])
def test_the_averaged_weights_load(name, limit):
    assert error_of(prior.load(HERE / "checkpoints" / name)) < limit


def test_both_exports_keep_the_weights(tmp_path):
    export(Export(model=str(CHECKPOINT), out=str(tmp_path / "ours")))
    export(Export(model=str(tmp_path / "ours"), out=str(tmp_path / "bare"), format="original"))
    assert error_of(prior.load(tmp_path / "ours")) < 2e-4
    expected = torch.load(CHECKPOINT)["ema_state_dict"]
    bare = torch.load(tmp_path / "bare")
    assert list(bare) == list(expected)
    assert all(torch.equal(bare[name], expected[name]) for name in expected)
    with pytest.raises(UserError, match="being exported"):
        export(Export(model=str(tmp_path / "ours"), out=str(tmp_path / "ours")))


def test_a_model_without_a_known_encoder_asks_for_it():
    with pytest.raises(UserError, match="--text-encoder"):
        prior.load(CHECKPOINT).generate(["a cat"])


def test_the_first_layer_of_each_block_starts_small():
    torch.manual_seed(0)
    weight = prior.PriorModel(16, 16, 40, 8, num_blocks=16).blocks[1][0].weight
    assert weight.abs().max().item() == pytest.approx(1 / 8 / 4, rel=0.01)  # 1/√64 and 1/√16


def test_the_original_preset_is_the_script():
    config = prior.Config.create(preset="original")
    assert (config.max_steps, config.global_batch_size, config.accumulation) == (500_000, 512, 1)
    assert (config.lr, config.warmup_steps, config.max_grad_norm) == (3e-4, 10_000, 5)
    assert (config.betas, config.eps, config.weight_decay) == ((0.9, 0.999), 1e-8, 0.01)
    assert (config.ema_decay, config.ema_start, config.text_dropout) == (0.999, 5000, 0.1)
    assert (config.precision, config.save_every, config.workers) == ("fp16", 500, 8)
    assert vars(config.model) == {"hidden_dim": 1280, "time_dim": 64, "num_blocks": 48}
    assert list(vars(config.filter).values())[:4] == [512, 0.5, 5.0, 0.99]
    assert config.text_encoder == config.image_encoder == "open_clip:ViT-H-14/laion2b_s32b_b79k"
    assert not (config.normalize or config.cache or config.wandb_entity)


def test_the_scripts_names_work_as_settings():
    config = prior.Config.create(
        updates=7,
        batch_size=12,
        grad_accum_steps=3,
        dataset_path="shards",
        clip_model_name=("ViT-B-32", "openai"),
        checkpoint_path=str(CHECKPOINT),
    )
    assert (config.max_steps, config.global_batch_size, config.device_batch_size) == (7, 12, 4)
    assert (config.data, config.image_encoder) == ("shards", "open_clip:ViT-B-32/openai")
    assert (config.init_from, config.run_dir) == (str(CHECKPOINT), str(CHECKPOINT.with_suffix("")))
