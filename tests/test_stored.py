"""Runs and exports that earlier versions stored still open, sample alike and resume."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from store import STEPS, WIDTH, sampling
from trainers import metrics, same_bits, weights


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
