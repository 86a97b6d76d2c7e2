"""What every trainer offers beside plain training: dry runs, later averages, model cards."""

import importlib
import json
import re

import numpy as np
import pytest
from store import sampling
from trainers import STEPS, metrics, picture_folder, same_bits, snapshot, weights


@pytest.mark.parametrize("has_data", [False, True])
def test_a_dry_run_reports_and_writes_nothing(trainer, call, has_data, tmp_path):
    data = ["--preset", "demo", "--data", picture_folder(tmp_path / "data", 70)] * has_data
    caches = has_data and "\ncache:" in call(trainer.command("train", "--print-config")).out
    before = snapshot(tmp_path)
    output = call(trainer.training(tmp_path / "run", "--dry-run", *data, *["--cache"] * caches))
    assert snapshot(tmp_path) == before and not (tmp_path / "run").exists()
    found = dict(line.split(maxsplit=1) for line in output.out.splitlines())
    assert list(found) == ["parameters", "memory", "time", "disk"]
    assert f"for {STEPS} steps" in found["time"] and ("the cache" in found["disk"]) == caches
    assert int(found["parameters"].split()[0].replace(",", "")) > 100


def test_a_dry_run_refuses_bad_data(trainer, call, tmp_path):
    command = trainer.training(tmp_path / "run", "--dry-run", "--data", tmp_path / "absent")
    assert "absent" in call(command, status=2).err


def test_the_average_can_be_chosen_after_training(trainer, finished, call, tmp_path):
    run_dir = tmp_path / "run"
    flags = ["--post-hoc-ema", "--post-hoc-every", 5, "--peak-tflops", 1e-3, "--save-every", STEPS]
    call(trainer.training(run_dir, *flags))
    assert same_bits(weights(run_dir), weights(finished))
    flops = [1e9 * row["mfu"] / row["samples_per_s"] for row in metrics(run_dir)]  # of a sample
    assert min(flops) > 1000

    def exported(width):
        out = tmp_path / str(width)
        call(trainer.command("export", run_dir, "--out", f"{out}/", "--ema-width", width))
        assert f"width {width}" in (out / "README.md").read_text()
        return weights(out)

    def distance(first, second):
        return sum(float(np.square(first[k].astype(float) - second[k]).sum()) for k in first)

    narrow, middle, wide = map(exported, (0.05, 0.12, 0.25))
    assert narrow.keys() == weights(finished).keys()
    assert 0 < distance(narrow, middle) < distance(narrow, wide)

    def sampled(name, model, *flags):
        call(sampling(trainer, model, tmp_path / name, *flags))
        return snapshot(tmp_path / name)

    direct = sampled("direct", run_dir, "--ema-width", 0.25)
    assert direct == sampled("exported", tmp_path / "0.25") != sampled("plain", run_dir)
    evaluation = trainer.command("eval", run_dir, *trainer.flags("eval"), "--ema-width", 0.25)
    output = call(evaluation)
    assert "width 0.25" in output.err and json.loads(output.out)["ema_width"] == 0.25
    loaded = importlib.import_module(trainer.module).load(run_dir, ema_width=0.25).state_dict()
    assert all(np.array_equal(loaded[name], wide[name]) for name in loaded.keys() & wide.keys())
    assert len(loaded.keys() & wide.keys()) > 4

    command = trainer.command("export", finished, "--out", tmp_path / "x", "--ema-width")
    assert "--post-hoc-ema" in call([*command, 0.1], status=2).err
    assert "0.2886" in call([*command, 0.3], status=2).err


@pytest.mark.parametrize("kind", ["safetensors", "original"])
def test_an_export_has_a_card_with_credit_and_settings(trainer, finished, call, kind, tmp_path):
    call(
        trainer.command(
            "export",
            finished,
            "--out",
            tmp_path / "model.x",
            "--format",
            kind,
            *trainer.flags("allow_loss"),
        )
    )
    card = (tmp_path / "model.x.md").read_text()
    assert f"library_name: {trainer.name}" in card and f"max_steps: {STEPS}" in card
    assert re.search(r"Paper: <https://arxiv\.org/", card) and "<https://github.com/" in card


def test_load_takes_a_repository_of_the_hub(trainer, finished, monkeypatch):
    asked, hub = [], importlib.import_module("huggingface_hub")
    monkeypatch.setattr(
        hub, "hf_hub_download", lambda name, file: asked.append(name) or finished / file
    )
    load = importlib.import_module(trainer.module).load
    ours, theirs = load(finished).state_dict(), load("someone/model").state_dict()
    assert set(asked) == {"someone/model"} and same_bits(ours, theirs)


def test_a_time_budget_is_kept_extended_and_repeated(trainer, call, clock, tmp_path):
    run_dir, flags = tmp_path / "run", ["--global-batch-size", 4, "--device", "cpu"]
    flags += ["--cooldown-share", 0.5, "--eval-every", 0, "--run-dir", run_dir]
    command = trainer.command("train", *trainer.flags("train"), *flags, "--time-budget")
    assert "--max-steps" in call([*command, "1m", "--max-steps", 5], status=2).err
    assert "5s is too short" in call([*command, "5s"], status=2).err and not run_dir.exists()
    start = clock.now
    assert "Plan for 32s" in call([*command, "32s"]).err and any(run_dir.glob("samples/*.png"))
    assert clock.now - start == pytest.approx(32, abs=2)
    assert "Timing" not in call([*command, "42s"]).err
    assert clock.now - start == pytest.approx(42, abs=2)
    rates = [row["lr"] for row in metrics(run_dir)]
    assert rates[-1] <= 0.1 * max(rates)
    again = ["--config", run_dir / "config.yaml", "--run-dir", tmp_path / "again"]
    call(trainer.command("train", *again))
    assert same_bits(weights(tmp_path / "again"), weights(run_dir))
