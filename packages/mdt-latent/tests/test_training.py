"""The modes, evaluation and sampling, through whole runs."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mdt_latent
from gencore import UserError
from gencore.data import open_source
from gencore.processes import World
from gencore.settings import read_yaml
from mdt_latent import cli
from mdt_latent.config import EvalConfig
from mdt_latent.data.conditions import Condition
from mdt_latent.data.crop import CentreCrop
from mdt_latent.data.latent_space import LatentSpace
from mdt_latent.evaluate import evaluate
from mdt_latent.flags import Evaluate
from mdt_latent.linear_probe import LinearProbe
from mdt_latent.pipeline import Pipeline


def lines(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def same_weights(first, second):
    first, second = (mdt_latent.load(run).state_dict() for run in (first, second))
    return all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("mode", ["plain", "masked", "routed"])
def test_each_mode_learns(mode, train):
    run_dir = train(mode=mode, max_steps=60, global_batch_size=16, lr=8e-4)
    losses = [line["loss"] for line in lines(run_dir)]
    assert np.mean(losses[-15:]) < 0.85 * np.mean(losses[:15])


def test_a_masked_run_resumes_exactly_and_evaluating_changes_nothing(train):
    train("broken", mode="masked", max_steps=2)
    broken = train("broken", mode="masked", max_steps=4)
    watched = {"sample_every": 2, "eval.every": 2, "eval.churn": 1, "eval.reference_count": 8}
    assert same_weights(broken, train("steady", mode="masked", max_steps=4, **watched))


def test_unmasked_tuning_keeps_the_decoder_on_two_ranks(train):
    masked = train("masked", mode="masked")
    settings = {"init_from": masked, "mask_ratio": 0}
    train("tuned", max_steps=2, **settings)
    scored = {"eval.every": 5, "eval.reference_count": 8, "eval.save_images": True}
    tuned = train("tuned", max_steps=5, nproc=2, sample_every=5, **settings, **scored)
    before, after = mdt_latent.load(masked), mdt_latent.load(tuned)
    assert torch.equal(before.mask_token, after.mask_token)
    assert not torch.equal(before.decoder_layer.linear.weight, after.decoder_layer.linear.weight)

    assert len(list(tuned.glob("fid/*unguided/*.png"))) == lines(tuned)[-1]["sample_count"] == 6
    alone = evaluate(Evaluate(model=str(tuned)))
    assert alone["fd_demo_cfg2"] == pytest.approx(lines(tuned)[-1]["fd_demo_cfg2"], rel=1e-3)


def test_a_typed_setting_is_obeyed_or_refused(train):
    first = train("first", image_size=20, sigma_data=0.3, max_steps=1)
    for settings, message in [
        ({"sigma_data": 0.15}, "`sigma_data` 0.3, not 0.15"),  # the preset's own value
        ({"model.hidden_size": 32}, "`model.hidden_size` 16, not 32"),
        ({"mode": "plain", "routes": [[0.5, 1, 1]]}, "no routes"),
    ]:
        with pytest.raises(UserError, match=message):
            train(init_from=first, **settings)
    recorded = read_yaml(train(init_from=first, max_steps=1) / "config.yaml")
    assert (recorded["image_size"], recorded["sigma_data"]) == (20, 0.3)
    assert mdt_latent.load(train("other", init_from=first, image_size=16)).input_size == 16
    with pytest.raises(UserError, match="records 2 as its `num_heads`"):
        mdt_latent.load(first, num_heads=4)


def test_each_evaluation_scores_only_its_own_images(train, tmp_path):
    settings = {"eval.every": 2, "eval.save_images": True, "eval.reference_count": 8}
    settings |= {"eval.cfg_scales": [None, 30], "eval.subdirs": True, "sample_every": 2, "lr": 0.03}
    clean = train("clean", max_steps=4, **settings)
    train("used", max_steps=2, **settings)
    stale = tmp_path / "used/fid/step-00000004-unguided/100000"
    stale.mkdir(parents=True)
    Image.new("RGB", (16, 16), "red").save(stale / "100099.png")
    used = train("used", max_steps=4, **settings)
    scores = [lines(run)[-1] for run in (clean, used)]
    assert scores[0]["fd_demo"] == scores[1]["fd_demo"] != scores[1]["fd_demo_cfg30"]
    assert (stale / "100005.png").exists() and (
        used / "samples/step-00000004-fid-cfg30.png"
    ).exists()


def test_eval_takes_statistics_files_and_keeps_its_folder_clean(train, tmp_path):
    run = train(**{"eval.every": 3, "eval.reference_count": 8})
    (statistics,) = run.glob("cache/*.npz")
    args = Evaluate(model=str(run), data=str(statistics), out=str(tmp_path / "out"), guidance=(2,))
    assert evaluate(args)["fd_demo_cfg2"] == pytest.approx(lines(run)[-1]["fd_demo_cfg2"])
    assert len(list(tmp_path.glob("out/cfg2/*.png"))) == 6 and (tmp_path / "out/cfg2.png").exists()
    with pytest.raises(UserError, match="in use"):
        evaluate(args)


def test_a_seed_draws_its_noise_then_its_class_then_its_churn():
    torch.manual_seed(0)
    model = mdt_latent.DiT(4, 2, 3, 8, 1, 2, num_classes=1500, zero_init=False)
    options = EvalConfig(num_steps=3, churn=1.0, batch_size=2)
    pipeline, seeds = Pipeline(model, LatentSpace(), Condition(), options), [1, 2, 2**32 + 7]
    latents = pipeline.generate(seed=seeds, guidance=2, decode=False)
    *_, (_, drawn) = pipeline.batches(seeds, None)
    generators = torch.Generator().manual_seed(7)
    noise, label = (
        torch.randn(1, 3, 4, 4, generator=generators),
        torch.randint(1500, (1,), generator=generators),
    )
    churn = torch.stack(
        [torch.randn(1, 3, 4, 4, generator=generators, dtype=float) for _ in range(3)]
    )
    expected = mdt_latent.heun_sample(
        model, noise, label, num_steps=3, cfg_scale=2, churn=1, churn_noise=churn
    )
    assert drawn == label and torch.equal(latents[2:], expected)


def test_the_probe_tells_real_classes_apart(photos, train):
    network = mdt_latent.DiT(16, 2, 3, 8, 1, 2, num_classes=2)
    model = Pipeline(network, LatentSpace("pixels"), Condition(), EvalConfig())
    source, crop = open_source(str(photos)), CentreCrop(16)
    probe = LinearProbe(source, model, World())
    assert probe.held_out_accuracy == 1
    shades = torch.tensor(np.stack([crop(source[index], None)["image"] for index in (19, 0)]))
    assert probe.classify(shades).tolist() == [1, 0]

    args = Evaluate(
        model=str(train(data=photos, lr=0, **{"model.zero_init": True})),
        probe=True,
        guidance=(1,),
        class_idx=0,
    )
    shares = [evaluate(replace(args, class_idx=label))["probe_accuracy"] for label in (0, 1)]
    assert sum(shares) == pytest.approx(1)  # an untrained model ignores the class


def test_data_without_classes_trains_an_unconditional_model(photos, train):
    run = train(data=photos / "dark_night", sample_every=3, **{"eval.every": 3})
    model = mdt_latent.load(run)
    assert model.y_embedder is None and "fd_demo" in lines(run)[-1]
    with pytest.raises(UserError, match="no classes"):
        model.generate([0])
    with pytest.raises(UserError, match="no classes to guide by"):
        model.generate(guidance=2)


def test_too_few_classes_and_max_epochs(photos, train):
    with pytest.raises(UserError, match="has 2 classes"):
        train(data=photos, num_classes=1)
    assert len(lines(train(data=photos, max_epochs=2, max_steps=99))) == 10
    assert len(lines(train("short", data=photos, max_epochs=2, epochs=1))) == 5


def test_sampling_by_name_and_number(train, tmp_path, monkeypatch, capsys):
    run = train(lr=0.03)

    def sample(out, *flags):
        argv = [run, "--out", tmp_path / out, "--num", 2, *flags]
        monkeypatch.setattr(sys, "argv", ["mdt-latent-sample", *map(str, argv)])
        cli.sample()
        return tmp_path / out

    by_name = np.load(sample("a.npy", "--class", "Green_Square", "--cfg-scale", 3))
    assert np.array_equal(by_name, np.load(sample("b.npy", "--class=5", "--guidance", 3)))
    assert not np.array_equal(by_name, np.load(sample("c.npy", "--class", 5)))
    folder = sample("many", "--class", 5, "--class", 0, "--seed", 10)
    assert [Path(p).stem for p in sorted(folder.glob("*.png"))][1:3] == [
        "000011-class5",
        "000012-class0",
    ]
    images = mdt_latent.load(run).generate([5, 0], num=2, seed=10).permute(0, 2, 3, 1)
    assert np.array_equal(images, [Image.open(path) for path in sorted(folder.glob("*.png"))])
    for name in ("gren square", 24):
        with pytest.raises(SystemExit, match="2"):
            sample("d.png", "--class", name)
    assert "'green square'" in capsys.readouterr().err
