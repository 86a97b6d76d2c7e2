"""Runs and exports that earlier versions stored still open, sample alike and resume."""

import csv
import importlib
import json
import shutil

import numpy as np
import pytest
import yaml
from PIL import Image
from store import STEPS, STEPS_LEFT, WIDTH, losses, on_files, rows, sampling, sampling_on
from trainers import TRAINERS, flattened, metrics, same_bits, weights

from gencore import UserError
from gencore.data import Cache
from gencore.runs import read_model
from gencore.settings import parse_training


def each_stored(pattern):
    """Runs a test for each `path` that matches in a release's folder, with its `trainer`."""
    cases = [
        pytest.param(trainer, path, id="-".join([trainer.name, *path.parts[-3:]]))
        for trainer in TRAINERS
        for path in sorted(trainer.folder.glob(f"tests/stored/*/{pattern}"))
    ]
    return pytest.mark.parametrize(("trainer", "path"), cases)


@pytest.fixture
def stored(trainer, tmp_path):
    copy = shutil.copytree(trainer.folder / "tests" / "stored", tmp_path / "stored")
    folders = [path.parent for path in copy.glob("*/export")]
    assert folders, "add one with tests/store.py"
    return folders


def assert_alike(first, second):
    """Other processors round differently."""
    if first.suffix == ".npy":
        np.testing.assert_allclose(np.load(first), np.load(second), rtol=1e-3, atol=1e-3)
    else:
        ours, theirs = (np.asarray(Image.open(path), float) for path in (first, second))
        assert ours.shape == theirs.shape and np.abs(ours - theirs).mean() < 0.1


def test_stored_models_sample_what_they_did(trainer, stored, call, tmp_path):
    name = trainer.contract.get("sample_name", "out.png")
    for folder in stored:
        for model, expected, flags in [
            ("export", "sampled", []),
            ("run", "sampled", []),
            (f"run/checkpoints/step-{STEPS:08d}", "sampled", []),
            ("run", "mixed", ["--ema-width", WIDTH]),
        ]:
            call(sampling(trainer, folder / model, tmp_path, *flags))
            assert_alike(tmp_path / name, folder / expected / name)


def test_stored_runs_resume(trainer, stored, call):
    for folder in stored:
        run_dir, before = folder / "run", metrics(folder / "run")
        train = trainer.command("train", "--config", run_dir / "config.yaml", "--run-dir", run_dir)
        call(train)
        assert same_bits(weights(run_dir), weights(folder / "export"))
        assert f"after step {STEPS}" in call([*train, "--max-steps", STEPS + 2]).err
        assert metrics(run_dir)[:STEPS] == before and len(metrics(run_dir)) == STEPS + 2
        assert not same_bits(weights(run_dir), weights(folder / "export"))
        summary = json.loads(call(["gencore", "inspect", run_dir, "--json"]).out)
        assert (summary["package"], summary["snapshots"]) == (trainer.name, [2, 4, 6])


def test_stored_runs_on_files_go_on_as_they_would_have(trainer, stored, call):
    for folder in (folder / "on-files" for folder in stored):
        call(on_files(trainer, folder / "photos", folder / "run", STEPS + 2))
        expected = json.loads((folder / "losses.json").read_text())["run"]
        assert losses(folder / "run") == pytest.approx(expected, rel=1e-3)


def test_stored_caches_and_shards_train_as_they_did(trainer, stored, call):
    for folder in (folder / "on-files" for folder in stored):
        if expected := json.loads((folder / "losses.json").read_text()).get("prepared"):
            released = ["--config", folder / "run" / "config.yaml"]  # presets may change
            call([*on_files(trainer, folder / "prepared", folder / "again", 2), *released])
            assert losses(folder / "again") == pytest.approx(expected, rel=1e-3)
        else:
            assert len(Cache(folder / "prepared")) == 10


@pytest.mark.parametrize("how", ["command", "config"])
@each_stored("*/stopped.json")
def test_stopped_runs_go_on_as_they_would_have(trainer, path, how, call, tmp_path, monkeypatch):
    monkeypatch.chdir(here := shutil.copytree(path.parent, tmp_path / "moved"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    stopped, before = json.loads(path.read_text()), metrics(here / "run")
    flags = stopped["flags"]
    if how == "config":  # the file names the place where the data was
        flags = ["--config", "run/config.yaml", "--data", flags[flags.index("--data") + 1]]
    said = call(trainer.command("train", *flags)).err
    assert f"after step {len(before)}" in said
    assert metrics(here / "run")[:-STEPS_LEFT] == before
    assert rows(here / "run")[-STEPS_LEFT:] == [
        pytest.approx(row, rel=1e-3) for row in stopped["rows"]
    ]
    assert read_model(here / "run", trainer.name).step == len(before) + STEPS_LEFT


@each_stored("budget")
def test_a_run_on_a_budget_keeps_its_samples_and_scores(trainer, path, call, tmp_path):
    run_dir = shutil.copytree(path, tmp_path / "moved") / "run"
    name = trainer.contract.get("sample_name", "out.png")
    for model, expected in ((run_dir, "sampled"), (run_dir / "best.safetensors", "sampled-best")):
        call(sampling_on(trainer, model, tmp_path / expected, run_dir.with_name("data")))
        assert_alike(tmp_path / expected / name, path / expected / name)
    call(["gencore", "report", run_dir, "--out", tmp_path / "scores.csv"])
    with (tmp_path / "scores.csv").open() as file:
        (row,) = csv.DictReader(file)
    scores = json.loads((path / "run/evaluations.jsonl").read_text())["scores"]
    numbers = {key: value for key, value in scores.items() if isinstance(value, float)}
    assert numbers and {key: float(row[f"{key} mean"]) for key in numbers} == pytest.approx(
        numbers, rel=1e-4
    )


def another(value):
    """A value of the same kind that differs, or None if there is no telling what would fit."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return 2 * value + 1 if isinstance(value, int) else value / 2 + 0.0625
    if isinstance(value, list) and value and another(value[-1]) is not None:
        return [*value[:-1], another(value[-1])]
    return f"{value}2" if isinstance(value, str) else None


@each_stored("presets/*.yaml")
def test_stored_settings_keep_every_value(trainer, path, call, capsys, tmp_path):
    """Under whatever name a setting has today, its stored value must arrive there."""
    config_class = importlib.import_module(trainer.module).Config
    stored = flattened(yaml.safe_load(path.read_text()))
    versions = {"format": stored["versions.format"]}
    stored = {k: v for k, v in stored.items() if not k.startswith(("versions.", "source.reader"))}

    def read(values):
        (tmp_path / "edited.json").write_text(json.dumps(values | {"versions": versions}))
        return parse_training(config_class, ["--config", str(tmp_path / "edited.json")]).flat()

    usual, lost, arrived = read(stored), [], 0
    printed = call(trainer.command("train", "--config", path, "--print-config")).out
    assert flattened(yaml.safe_load(printed)).items() >= usual.items()
    for key, value in stored.items():
        if another(value) is None:
            continue
        try:
            changed = read(stored | {key: another(value)})
        except UserError:
            continue  # it was read, and does not suit the others
        betas = zip(usual["betas"], changed["betas"], strict=True)
        if (value, another(value)) in [*betas, *((usual[name], changed[name]) for name in usual)]:
            arrived += 1
        elif f"`{key}` has no effect" not in capsys.readouterr().err:
            lost.append(key)
    assert lost == [] and arrived > len(stored) / 2
    if path.stem == "original":  # the research recipe never changes
        # Its data's place may, and a file that lists paella's levels asks for exactly those.
        free = {key: usual[key] for key in usual.keys() & {"data", "drop_levels"}}
        assert config_class.create(preset="original").flat() | free == usual
