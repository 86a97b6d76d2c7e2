"""Runs and exports that earlier versions stored still open, sample alike and resume."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from store import STEPS, WIDTH, losses, on_files, sampling
from trainers import metrics, same_bits, weights

from gencore.data import Cache


@pytest.fixture
def stored(trainer, tmp_path):
    copy = shutil.copytree(trainer.folder / "tests" / "stored", tmp_path / "stored")
    folders = [path for path in copy.iterdir() if path.is_dir()]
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
    if f"{trainer.name}-prepare" not in trainer.scripts:
        pytest.skip("it has no frozen encoder")
    for folder in (folder / "on-files" for folder in stored):
        if expected := json.loads((folder / "losses.json").read_text()).get("prepared"):
            released = ["--config", folder / "run" / "config.yaml"]  # presets may change
            call([*on_files(trainer, folder / "prepared", folder / "again", 2), *released])
            assert losses(folder / "again") == pytest.approx(expected, rel=1e-3)
        else:
            assert len(Cache(folder / "prepared")) == 10
