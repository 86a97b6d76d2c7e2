"""The original's config tree and overrides, beside our flags."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import mdt_latent
from gencore import UserError
from mdt_latent import cli
from mdt_latent.original.command_line import parse_jobs

TREE = Path(mdt_latent.__file__).parent / "original" / "configs"


def one(*argv):
    (config,) = parse_jobs([str(word) for word in argv])
    return config


def test_the_original_preset_is_the_script_and_the_tree():
    config = one("--preset", "original")
    assert list(vars(config.model).values()) == ["dit", 12, 768, 12, 2, 1, 4.0, 8, 512, 16, True]
    assert (config.lr, config.betas, config.eps, config.weight_decay) == (
        1e-4,
        (0.9, 0.999),
        1e-8,
        0,
    )
    assert (config.ema_decay, config.ema_warmup, config.warmup_steps) == (0.9999, False, 0)
    assert (config.p_mean, config.p_std, config.sigma_data) == (-1.2, 1.2, 0.5)
    assert (config.class_drop_prob, config.max_grad_norm, config.precision) == (0.1, None, "fp32")
    assert (config.optimizer, config.bold_positions, config.sigma_max) == ("adamw", False, None)
    assert config.learning_rate(1) == config.learning_rate(10**6) == 1e-4
    assert config.token_dropping() == (0, []) and config.codec == "stabilityai/sd-vae-ft-ema"
    in_tree = {"run_dir": "runs/tread_b", "wandb_project": "tread_github_test"}
    assert one("model=dit") == replace(config, input_size=32, in_channels=4, **in_tree)


def test_overrides_and_flags_mix_and_flags_win():
    config = one(
        *("--compile", "model=tread", "--data", "a=b", "train.general.batch_size=64", "--seed", 3),
        *("global_seed=9", "dataset.num_classes=7", "train.eval.cfg_scales=[null,1.5]"),
        *("model.model.backbone_type=DiT-XL/4", "train.diffuser.P_mean=-0.5", "max_steps=1e3"),
        *("log_wandb=false", "train.eval.seeds='1,2,5-10'", "train.eval.fid_num_samples=4"),
        *("hydra.run.dir=.", "run_name=${model.model.params.cond_mode}", "enable_eval=false"),
    )
    assert (config.compile, config.data, config.seed, config.num_classes) == (True, "a=b", 3, 7)
    assert (config.model.depth, config.model.patch_size, config.global_batch_size) == (28, 4, 64)
    assert (config.p_mean, config.max_steps, config.wandb_project) == (-0.5, 1000, None)
    assert (config.eval.scales(), config.eval.seed_list()) == ([1, 1.5], [1, 2, 5, 6])
    assert (config.run_dir, config.eval.every) == ("runs/adaln", 0)


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        ("model=tread", (0, [(0.5, 2, 8)])),
        ("model=tread train.general.mask_ratio=0.25", (0, [(0.25, 2, 8)])),
        ("model=tread train.general.mask_ratio=0", (0, [])),
        ("model=tread model.model.params.routes.0.end_layer_idx=5", (0, [(0.5, 2, 5)])),
        ("model=tread model.model.params.enable_routing=false", (0, [])),
        ("train.general.mask_ratio=0.75", (0.75, [])),
        ("--mode masked", (0.5, [])),
        ("--preset small --backbone DiT-L/2", (0, [(0.5, 2, 20)])),
        ("--routes 0.25 0 0 0.5 1 2", (0, [(0.25, 0, 0), (0.5, 1, 2)])),
    ],
)
def test_the_mode(argv, expected):
    assert one(*argv.split()).token_dropping() == expected


def test_beside_a_preset_only_the_overrides_count():
    expected = one("--lr", "1e-4")
    assert one("--preset", "demo", "train.optimizer.lr=1e-4") == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_tree_of_ones_own(encoding, tmp_path):
    tree = shutil.copytree(TREE, tmp_path / "my configs")
    text = (TREE / "config.yaml").read_text().replace("model: dit", "model:\xa0mine")
    text = text.replace("train_path: null", "train_path: ${hydra:runtime.cwd}/données")
    (tree / "config.yaml").write_text(text.replace("  - _self_\n", ""), encoding, newline="\r\n")
    (tree / "model/mine.yaml").write_text(
        (TREE / "model/tread.yaml").read_text().replace("B/", "S/")
    )
    (tree / "unused.yaml").write_text("a: [")
    config = one("--config-dir", tree)
    assert (config.model.hidden_size, config.mode) == (384, "routed")
    assert config.data == f"{Path.cwd()}/données"
    assert one("--config", tree / "config.yaml") == one("-cp", tree, "-cn", "config") == config
    with pytest.raises(UserError, match=r"my configs/unused\.yaml"):
        one("--config-dir", tree, "--config-name", "unused")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("train.general.batch_sise=3", "train.general.batch_size"),
        ("+train.general.batch_sise=3", "train.general.batch_size"),
        ("model=tred", "tread"),
        ("model.model._target_=os.system", "only dit.get_model"),
        ("model.model.params.learn_sigma=true", "only false"),
        ("model.model.params.cond_mode=cross", "only adaln"),
        ("train.eval.solver=euler", "only null"),
        ("model.model.backbone_type=DiT-M/2", "no backbone"),
        ("train.eval.seeds=1-9", "gives 9"),
        ("train.optimizer.lr=1,2", "--multirun"),
        ("-m global_seed=range(1000000000)", "1000 jobs"),
        ("run_name=${nothing}", "nothing"),
        ("run_name=null", "Give both a value"),
        ("run_name=[", "Hydra"),
        ("--config-dir nowhere", "nowhere"),
        ("--routes 0.5 2 9", "does not fit"),
    ],
)
def test_mistakes_are_named(argv, message):
    with pytest.raises(UserError, match=message):
        parse_jobs(argv.split())


def test_a_sweep_trains_each_job_in_its_own_folder(tmp_path, monkeypatch):
    flags = "--preset demo --max-steps 1 --sample-every 0 --model.hidden-size 16 --warmup-steps 0"
    sweep = ["-m", "train.optimizer.lr=0.1,0.2", "mode=plain,masked", f"results_dir='{tmp_path}'"]
    monkeypatch.setattr(sys, "argv", ["mdt-latent-train", *flags.split(), *sweep])
    cli.train()
    lines = {p.parent.name: json.loads(p.read_text()) for p in tmp_path.glob("*/*/metrics.jsonl")}
    assert {name: (line["lr"], "reconstruction" in line) for name, line in lines.items()} == {
        f"train.optimizer.lr={lr},mode={mode}": (lr, mode == "masked")
        for lr in (0.1, 0.2)
        for mode in ("plain", "masked")
    }


def test_accelerates_precision_is_the_default(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert (one().precision, one("--precision", "fp32").precision) == ("bf16", "fp32")


def test_nvidias_inception_pickle_is_never_opened():
    assert one("train.eval.inception_path=inception-2015-12-05.pkl").eval.features == "inception"
    assert one("train.eval.inception_path=a.pth").eval.features == "inception:a.pth"
