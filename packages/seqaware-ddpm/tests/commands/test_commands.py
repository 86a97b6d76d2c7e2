"""Sampling and evaluating."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from gencore.evaluation import load_features
from gencore.runs import read_model, write_model
from seqaware_ddpm import load


def images_in(folder):
    return {
        path.name: np.array(Image.open(path), int) for path in sorted(Path(folder).glob("*.png"))
    }


@pytest.mark.parametrize(
    "sampler", ["--eta 0", "--eta 1 --skip-type quad", "--sample-type ddpm_noisy", "--timesteps 14"]
)
def test_a_seed_gives_one_image_whatever_the_batch(command, run_dir, sampler):
    command("sample", f"{run_dir} {sampler} --out all --seed 3 --num 5")
    command("sample", f"{run_dir} {sampler} --out few --seeds 7,4-5 --batch-size 2")
    whole, few = images_in("all"), images_in("few")
    assert list(few) == ["000004.png", "000005.png", "000007.png"]
    assert all(abs(whole[name] - few[name]).max() <= 1 for name in few)
    assert abs(whole["000004.png"] - whole["000005.png"]).max() > 50


def test_generate_gives_what_the_command_writes(command, run_dir):
    command("sample", f"{run_dir} --out all --seed 3 --num 2 --steps 2")
    images = load(run_dir).generate(num=2, steps=2, seed=3)
    assert images.dtype == torch.uint8
    assert np.array_equal(images.permute(0, 2, 3, 1), list(images_in("all").values()))


def test_two_ranks_share_the_seeds_and_the_score(command, run_dir, photos):
    flags = f"{run_dir} --num 5 --batch-size 1 --reference {photos} --features demo --fid-log log"
    command("sample", f"{flags} --out one")
    command("sample", f"{flags} --out two --num_process_per_node 2")
    np.testing.assert_equal(images_in("two"), images_in("one"))
    one, two = (
        json.loads(line.partition("): ")[2]) for line in Path("log").read_text().splitlines()
    )
    assert two["sample_count"] == 5 and two["fd_demo"] == pytest.approx(one["fd_demo"], rel=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--out"),
        ("--out a --seeds 0-99999999999", "at most"),
        ("--out a --seed 4294967295 --num 2", "Seeds run"),
        ("--out a --timesteps 5000", "steps"),
        ("--out a --seeds 1-2 --num 9", "--seeds stands for"),
        ("--out a -i b", "--image-folder"),
        ("--out a --eta 1 --sample-type renoise", "DDIM's"),
        ("--out a --features demo", "--reference"),
        ("--out a --reference absent.npz --features demo", "absent.npz"),
    ],
)
def test_sampling_refuses_before_it_writes(command, run_dir, flags, message):
    assert message in command("sample", f"{run_dir} {flags}", status=2).err
    assert not list(Path().iterdir())


def test_eval_names_its_sampler_and_finds_the_training_data(command, train, photos):
    folder = train(f"--preset demo --data {photos} --max-steps 1 --evaluation.features demo")
    scores = json.loads(command("evaluate", f"{folder} --eta 0.5 --num 6").out)
    assert scores["fd_demo"] > 0 and {"kid_demo", "precision_demo", "recall_demo"} < scores.keys()
    expected = {
        "sample_count": 6,
        "reference": str(photos),
        "sample_type": "generalized",
        "eta": 0.5,
    }
    assert {key: scores[key] for key in expected} == expected


def test_converted_weights_are_not_taken_for_a_demo(command, run_dir):
    command("export", f"{run_dir} --out a.pth --format original --allow-loss")
    command("export", "a.pth --out today")
    saved = read_model("today", "seqaware-ddpm")
    write_model(replace(saved, config={**saved.config, "data": None}), Path("earlier"))
    for name in ("a.pth", "today", "earlier"):
        assert "does not record its data" in command("evaluate", name, status=2).err


def test_statistics_from_npz_and_from_a_pickled_npy(command, run_dir):
    rows = load_features("demo")(load(run_dir).sample(range(8))).double()
    statistics = {"mu": rows.mean(0).numpy() + 1, "sigma": np.asfortranarray(torch.cov(rows.T))}
    np.savez("a.npz", **statistics)
    np.save("a.npy", statistics)
    for name in ("a.npz", "a.npy"):
        scores = json.loads(command("evaluate", f"{run_dir} --data {name} --features demo").out)
        assert scores["fd_demo"] == pytest.approx(rows.shape[1], rel=1e-4)

    class Planted:
        def __reduce__(self):
            return os.mkdir, ("planted",)

    np.save("b.npy", {"mu": Planted()})
    assert "never loaded" in command("evaluate", f"{run_dir} --data b.npy", status=2).err
    assert not Path("planted").exists()
