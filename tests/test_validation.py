"""The held-out loss, the best model, copies, and the record of each evaluation."""

import importlib
import json
import re

import pytest
from PIL import Image
from trainers import metrics, picture_folder, same_bits, weights

from gencore.runs import read_model


@pytest.fixture
def train(trainer, call, tmp_path):
    def train(name, data, *flags):
        usual = ["--preset", "demo", "--data", data, "--max-steps", 4, "--eval-every", 2]
        said = call(trainer.training(tmp_path / name, *usual, "--save-every", 4, *flags)).err
        return [row for row in metrics(tmp_path / name) if "val_loss" in row], said

    return train


def test_a_validation_split_is_measured_and_changes_no_result(trainer, train, tmp_path):
    for split, count in {"train": 8, "val": 4}.items():
        picture_folder(tmp_path / "data" / split, count)
    rows, said = train("run", tmp_path / "data")
    assert [(row["step"], row["val_count"]) for row in rows] == [(2, 4), (4, 4)]
    assert all(0 < row["val_loss"] != row["train_loss"] for row in rows)
    assert "cannot tell" in said.splitlines()[-2]
    assert "cannot tell" in (tmp_path / "run" / "report.html").read_text()
    saved = read_model(tmp_path / "run/best.safetensors", trainer.name)
    assert saved.step == min(rows, key=lambda row: row["val_loss"])["step"]
    assert saved.tensors.keys() == weights(tmp_path / "run").keys()
    importlib.import_module(trainer.module).load(tmp_path / "run/best.safetensors")

    assert train("plain", tmp_path / "data", "--eval-every", 0)[0] == []
    assert same_bits(weights(tmp_path / "plain"), weights(tmp_path / "run"))


def test_only_held_out_samples_give_a_loss_and_its_noise_is_fixed(train, tmp_path):
    data = picture_folder(tmp_path / "data", 24)
    rows, said = train("same", data, "--val-data", data, "--max-steps", 1)
    assert rows == [] and "is the training data" in said
    # Without a learning rate, only new noise or other samples could move the loss.
    still = ["--val-share", 0.3, "--lr", 0]
    train("share", data, *still, "--max-steps", 1)
    (first, second), said = train("share", data, *still, "--max-steps", 2)
    assert 2 < first["val_count"] < 14 and f"Holding out {first['val_count']} of 24" in said
    assert first["val_loss"] == pytest.approx(second["val_loss"], rel=1e-5)


def test_other_held_out_samples_start_the_comparison_anew(trainer, train, tmp_path):
    data, run = picture_folder(tmp_path / "data", 8), tmp_path / "run"
    flags = ["--val-data", picture_folder(tmp_path / "val", 18), "--eval-every", 1]
    flags += ["--val-samples", 32]
    train("run", data, *flags)
    # Whatever the losses on the new samples are, they cannot beat this one.
    kept = max(run.glob(".best/*"), key=lambda path: int(path.name.partition("_")[0]))
    kept.rename(kept.with_name(kept.name.partition("_")[0] + "_-1.0.safetensors"))
    before = (run / "best.safetensors").read_bytes()
    assert "starts anew" not in train("run", data, *flags, "--max-steps", 5)[1]
    assert (run / "best.safetensors").read_bytes() == before

    picture_folder(tmp_path / "val", 20)
    rows, said = train("run", data, *flags, "--max-steps", 6)
    assert "starts anew" in said and "too seldom" in said and rows[-1]["val_since"] == 5
    assert read_model(run / "best.safetensors", trainer.name).step == 6
    assert (run / "best-until-step-00000005.safetensors").read_bytes() == before


def test_eval_is_recorded_and_an_untrained_model_copies_nothing(trainer, train, call, tmp_path):
    train("run", picture_folder(tmp_path / "data", 8), "--max-steps", 1, "--eval-every", 0)
    flags = [*trainer.flags("eval"), *trainer.flags("eval_on_files"), "--num", 4]
    scores = json.loads(call(trainer.command("eval", tmp_path / "run", *flags)).out)
    (recorded,) = map(json.loads, (tmp_path / "run/evaluations.jsonl").read_text().splitlines())
    assert (recorded["step"], recorded["how"]["sample_count"]) == (1, 4)
    assert recorded["scores"] and recorded["scores"].items() <= scores.items()
    if trainer.sampler == "sample" and "sample_name" not in trainer.contract:  # it draws images
        assert (scores["copied_share"], scores["searched_count"]) == (0, 8)
        assert scores["reference_count"] <= 8  # those that were read, not the limit
        assert Image.open(next(tmp_path.glob("run/samples/*-copies.png"))).height > 4 * 64


def test_copies_stay_on_one_side_of_the_split(train, tmp_path):
    data, held_out = picture_folder(tmp_path / "data", 12), picture_folder(tmp_path / "val", 4)
    for path in list(data.rglob("*.JPG")):
        for folder in (data, held_out) if path.stem == "0" else (data,):
            copy = folder / path.parent.name / f"copy of {path.stem}.png"
            Image.open(path).save(copy)
            copy.with_suffix(".txt").write_text("a copy")
    rows, said = train("named", data, "--val-data", held_out, "--max-steps", 1)
    assert rows[0]["val_count"] == 4 and "1 of 5 held-out samples are copies" in said
    train("share", data, "--val-share", 0.15, "--max-steps", 1)
    state = json.loads(next(tmp_path.glob("share/checkpoints/*/state.json")).read_text())
    numbers = [re.search(r"\d+", key)[0] for key in state["remembered"]["share"][1]]
    assert numbers and all(numbers.count(number) == 2 for number in numbers)
