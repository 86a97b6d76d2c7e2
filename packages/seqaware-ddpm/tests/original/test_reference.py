"""The outputs, checkpoints and command lines of the original code."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from gencore import UserError
from gencore.runs import read_torch_file
from gencore.runs.checkpoints.format import read_part
from gencore.settings import parse_training
from gencore_testing import relative_error, replay_case
from seqaware_ddpm import Config, load

HERE = Path(__file__).parents[1]
TINY_YML = HERE / "checkpoints" / "tiny.yml"


@pytest.mark.parametrize("case", sorted(HERE.glob("reference/*.json")), ids=lambda path: path.stem)
def test_case(case):
    replay_case(case)


def error_of(model):
    arrays = np.load(HERE / "checkpoints" / "expected.npz")
    output = model(torch.tensor(arrays["x"]), torch.tensor(arrays["t"]))
    return relative_error(output, arrays["ema_output"])


@pytest.mark.parametrize("name", ["ckpt.pth", "model_1_ema.pth", "."])
def test_the_average_loads(original_run, name):
    assert error_of(load(original_run / name)) < 1e-4


def test_a_lone_file_takes_named_settings_and_is_refused_without(original_run):
    lone = shutil.copy(original_run / "model_1_ema.pth", "lone.pth")
    assert error_of(load(lone, config=str(TINY_YML))) < 1e-4
    with pytest.raises(UserError, match="--config"):
        load(lone)
    with pytest.raises(UserError, match="do not fit"):
        load(lone, config="cifar10")


def test_the_original_format_has_its_keys_in_its_order(original_run, run_dir, command):
    command("export", f"{original_run / 'ckpt.pth'} --out out/a.pth --format original")
    ours, theirs = torch.load("out/a.pth"), torch.load(original_run / "model_1_ema.pth")
    assert list(ours) == list(theirs)
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)
    assert (
        "32 groups"
        in command("export", f"{run_dir} --out b.pth --format original --allow-loss").err
    )
    assert torch.equal(load("b.pth").sample([1]), load(run_dir).sample([1]))


def test_a_run_of_the_original_goes_on_where_it_was(original_run, photos, train):
    before = {path: path.read_bytes() for path in original_run.iterdir()}
    flags = f"--config {TINY_YML} --doc tiny --ni --sample-every 0 --log-every 1 --optim.lr 0"
    with pytest.raises(UserError, match="2 epochs"):
        train(f"{flags} --resume_training", tiny=False)
    with pytest.raises(UserError, match=r"diffusion\.beta_end"):
        train(f"{flags} --epochs 3 --diffusion.beta-end 0.1", tiny=False)
    train(f"{flags} --resume_training --epochs 3", tiny=False)

    rows = (original_run / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(row)["step"] for row in rows] == [11, 12, 13, 14, 15]
    assert all(path.read_bytes() == content for path, content in before.items())
    state = read_part(original_run / "checkpoints" / "step-00000015", "updater")["state"]
    assert {int(moments["step"]) for moments in state.values()} == {15}
    # With a rate of 0 the weights stand still, and the average moves five steps towards them.
    live = read_torch_file(original_run / "ckpt.pth")["model_dict"]
    old, new = (torch.load(original_run / f"model_{epoch}_ema.pth") for epoch in (1, 2))
    torch.testing.assert_close(new, {key: old[key].lerp(live[key], 1 - 0.9**5) for key in old})


def test_its_two_command_lines_work_and_never_delete(photos, train, command):
    Path("configs").mkdir()
    shutil.copy(TINY_YML, "configs")
    flags = "--config tiny.yml --doc a --ni --num_consecutive_steps 0 --lamda 0 --verbose info"
    flags += " --num_process_per_node 1 --local_rank 0 --comment x --sample-every 0"
    with pytest.raises(UserError, match="no checkpoint to resume"):
        train(f"{flags} --resume_training", tiny=False)
    folder = train(flags, tiny=False)
    (folder / "notes.txt").write_text("mine")
    assert train(flags, tiny=False) == Path("exp/logs/a") and (folder / "notes.txt").exists()
    assert sorted(path.name for path in folder.glob("*.pth")) == [
        "model_0_ema.pth",
        "model_1_ema.pth",
    ]

    generate = "--config tiny.yml --doc a --num_samples 9 --timesteps 2 --eta 0 --ni --model_ema"
    generate += " --seeds=1,5-6 --num_process_per_node 1 -i ./b --ckpt_id"
    command("sample", f"{generate} 0")
    names = sorted(path.name for path in Path("exp/image_samples/b").glob("*.png"))
    assert names == ["000001.png", "000005.png", "000006.png"]
    assert "[0, 1]" in command("sample", f"{generate} 7", status=2).err
    assert "cifar10_train_stat" in command("sample", f"{generate} 0 --fid_log f", status=2).err


@pytest.mark.parametrize(
    ("name", "size", "levels", "flip", "batch", "epochs", "lr", "clip", "rate", "folder"),
    [
        ("cifar10", 32, (1, 2, 2, 2), False, 32, 1200, 2e-4, 1, 0.9999, "cifar10"),
        ("celeba.yml", 64, (1, 2, 2, 2, 4), True, 32, 1200, 2e-4, 1, 0.9999, "celeba/celeba"),
        ("afhq.yml", 64, (1, 2, 2, 2, 4), True, 32, 2000, 2e-4, 1, 0.9999, "afhq"),
        ("ffhq64.yml", 64, (1, 2, 2, 2, 4), True, 64, 1500, 2e-4, 1, 0.9999, "ffhq64"),
        ("celebahq", 256, (1, 1, 2, 2, 4, 4), False, 6, 900, 2e-5, None, 0.999, "train.lmdb"),
    ],
)
def test_shipped_configurations(name, size, levels, flip, batch, epochs, lr, clip, rate, folder):
    config = parse_training(Config, f"--config {name} --exp e --num_process_per_node 4".split())
    model = config.design().model
    assert (model.image_size, model.ch_mult, config.random_flip) == (size, levels, flip)
    assert (config.global_batch_size, config.epochs, config.ema_decay) == (4 * batch, epochs, rate)
    assert (config.lr, config.max_grad_norm, config.warmup_steps) == (lr, clip, 0)
    assert config.betas == (0.9, 0.999)
    assert (model.ch, model.num_groups, model.attn_resolutions) == (128, 32, (16,))
    assert (config.seed, config.lamda, config.num_consecutive_steps) == (1024, 1, 2)
    assert (config.optimizer, config.ema_warmup, config.precision) == ("adam", False, "fp32")
    assert config.diffusion.prediction_type == "epsilon"
    assert config.data.startswith(str(Path("e/datasets").resolve()))
    assert config.data.endswith(folder)


def test_absent_keys_mean_what_they_should():
    values = yaml.safe_load(TINY_YML.read_text())
    del values["optim"]["grad_clip"], values["optim"]["beta2"]
    config = Config.create(**values)
    assert (config.max_grad_norm, config.betas[1]) == (None, 0.999)
