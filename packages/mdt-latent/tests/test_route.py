"""What a time budget chooses, and the cache that runs share."""

import json
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import mdt_latent
from gencore import UserError
from gencore.data import Cache
from gencore.processes import World
from gencore.runs import Run
from gencore.runs.history import History
from gencore.sampling import ipndm_sample
from gencore.settings import read_yaml
from mdt_latent import Config, route
from mdt_latent.data import open as opening
from mdt_latent.data.codecs import Autoencoder
from mdt_latent.inputs import open_inputs, resolve
from mdt_latent.method.sampler import sigma_schedule

A_CORE = 8e10  # operations a second


def save(folder, numbers, size=(16, 16), mode="RGB"):
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        pixels = np.random.default_rng(number).integers(0, 256, (8, 8, len(mode)), np.uint8)
        Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR).save(
            folder / f"{number}.png"
        )
    return folder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GENCORE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def vae(make_vae, monkeypatch):
    monkeypatch.setattr(opening, "SD_VAE", make_vae()[0])


@pytest.fixture
def encoded(vae, monkeypatch):
    """Gives the number of pictures that were encoded since it was last called."""
    counts, encode = [], Autoencoder.encode

    def counting(self, images):
        counts.append(len(images))
        return encode(self, images)

    def take():
        total, counts[:] = sum(counts), []
        return total

    monkeypatch.setattr(Autoencoder, "encode", counting)
    return take


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """The settings and the data of a run on one core, where a picture takes a second to encode."""
    monkeypatch.setattr(route, "convolution_flops", lambda *_: A_CORE)
    monkeypatch.setattr(route, "_seconds_for_a_picture", lambda _: 1.0)
    monkeypatch.setattr(Run, "seconds_left", lambda run: run.config.budget_seconds())

    def plan(data, budget, **settings):
        shutil.rmtree(tmp_path / "plan", ignore_errors=True)
        config = Config.create(data=data, time_budget=budget, run_dir=tmp_path / "plan", **settings)
        with Run(config, World()) as run:
            inputs = open_inputs(run)
            return resolve(run.config, inputs), inputs.data

    return plan


@pytest.mark.parametrize(
    ("budget", "mode", "settings", "size", "on_pixels"),
    [
        ("3m", "RGB", {}, "72x56", True),
        ("30m", "RGB", {}, "148x112", False),
        ("2d", "RGB", {}, "200x150", False),
        ("30m", "RGBA", {}, "148x112", True),
        ("3m", "RGB", {"image_size": 128}, 128, True),
        ("3m", "RGB", {"image_size": 32, "codec": None}, 32, True),
        ("30m", "RGB", {"codec": "pixels"}, "148x112", True),
    ],
)
def test_the_time_and_the_pictures_choose_the_route(
    planned, vae, tmp_path, budget, mode, settings, size, on_pixels
):
    config, data = planned(save(tmp_path / "d", range(3), (200, 150), mode), budget, **settings)
    assert (config.image_size, data.space.codec == "pixels") == (size, on_pixels)


def test_without_the_autoencoder_a_budget_takes_pixels(planned, train, tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "SD_VAE", str(tmp_path / "absent"))
    data = save(tmp_path / "d", range(3), (100, 100))
    assert planned(data, "30m")[0].codec == "pixels"
    with pytest.raises(UserError, match="--codec pixels"):
        train(preset="modern", data=data)


@pytest.mark.parametrize("side", [28, 32, 72, 100, 128, 512])
def test_a_step_has_about_as_many_tokens_at_any_size(planned, tmp_path, side):
    config, _ = planned(save(tmp_path / "d", range(2)), "3m", image_size=side, codec="pixels")
    patch, coarsening = config.model.patch_size, config.model.coarsening
    assert 7 <= side / patch / coarsening <= 9 and 3 * patch**2 < config.model.hidden_size
    assert config.noise_scale == pytest.approx(max(side / 32, 1), abs=0.01)


@pytest.mark.parametrize("side", [32, 64, 512])
@pytest.mark.parametrize("larger", [{}, Config.LADDER[-1][0]])
def test_samples_keep_the_spread_of_brightness(planned, tmp_path, side, larger):
    config, data = planned(save(tmp_path / "d", range(2)), "3m", image_size=side, codec="pixels")
    config = config.with_untyped(larger)
    levels = {key: getattr(config, key) for key in ("sigma_min", "sigma_max", "noise_scale")}
    space = replace(data.space, **levels).noise_range(config.model.coarsening)
    sigmas = sigma_schedule(config.eval.num_steps, *space).tolist()
    # Of photographs' mean brightness, as one coordinate of an orthonormal basis.
    variance = (0.26 * config.pixel_scale) ** 2 * 3 * side**2
    start = torch.tensor([sigmas[0]])
    end = ipndm_sample(lambda x, sigma: x * variance / (variance + sigma**2), start, sigmas)
    assert 0.95 < end / variance**0.5 < 1.03


def test_a_budget_encodes_what_pays_from_every_class(planned, encoded, tmp_path, capsys):
    save(tmp_path / "d" / "common", range(297))
    save(tmp_path / "d" / "rare", range(300, 303))

    def chosen(budget):
        source = planned(tmp_path / "d", budget, codec=opening.SD_VAE, val_share=0)[1].source
        assert isinstance(source, Cache)
        return {source.key(index) for index in range(len(source))}

    few = chosen("200s")
    assert Counter(key.split("/")[0] for key in few) == {"common": 95, "rare": 1}
    assert encoded() == 96 and "takes 96 of 300" in capsys.readouterr().err
    assert chosen("250s") == few and encoded() == 0
    assert few < chosen("400s") and encoded() == 96
    assert len(chosen("200s")) == 192 and encoded() == 0
    assert len(chosen("10m")) == 300 and encoded() == 108


def test_a_budget_that_pays_for_all_takes_all_although_most_are_cached(planned, encoded, tmp_path):
    data, settings = save(tmp_path / "d", range(120)), {"codec": opening.SD_VAE, "val_share": 0}
    assert planned(data, "200s", **settings)[0].max_pictures == 96 == encoded()
    assert len(planned(data, "5m", **settings)[1].source) == 120 and encoded() == 24


def test_spare_time_encodes_more_views_of_few_pictures(planned, encoded, cache, tmp_path):
    data = save(tmp_path / "d", range(40))

    def views(budget, **settings):
        return planned(data, budget, codec=opening.SD_VAE, **settings)[0].latent_views, encoded()

    assert views("1h", dry_run=True) == (8, 8)
    shutil.rmtree(cache, ignore_errors=True)
    assert views("150s") == (None, 40)
    assert views("6m") == (3, 80)
    assert views("1h") == (8, 200)
    assert views("1h", latent_views=2) == (2, 0)
    assert views("1h", augment_latents=False) == (None, 0)
    assert views("1h", condition_from="gray")[0] is None
    with pytest.raises(UserError, match="--latent-views needs pictures that are cached"):
        views("1h", latent_views=2, cache=False)


def test_views_that_an_earlier_run_encoded_cost_no_time(planned, encoded, tmp_path, capsys):
    data, settings = save(tmp_path / "d", range(40)), {"codec": opening.SD_VAE}
    planned(data, "1h", latent_views=5, **settings)
    assert encoded() == 200 and "adds 2.7 min" in capsys.readouterr().err
    assert planned(data, "150s", **settings)[0].latent_views == 5  # it could pay for none
    assert encoded() == 0 and "adds 0.0 min" in capsys.readouterr().err
    planned(data, "150s", latent_views=7, **settings)
    assert encoded() == 80 and "adds 1.3 min" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("count", "budget", "views"),
    [(1000, "2h", 2), (3000, "5h", 1), (3000, "12h", 2), (3000, "9d", 5), (9000, "9d", 1)],
)
def test_a_larger_set_spends_less_on_views(tmp_path, monkeypatch, count, budget, views):
    monkeypatch.setattr(Run, "seconds_left", lambda run: run.config.budget_seconds())
    with Run(Config.create(time_budget=budget, run_dir=tmp_path, preset="modern"), World()) as run:
        assert route._choose_views(run, count, each=1.0) == views


def test_a_budget_that_encoding_would_use_up_is_refused(planned, encoded, tmp_path):
    with pytest.raises(UserError, match=r"encoding 96 pictures.*Give --time-budget 3m"):
        planned(save(tmp_path / "d", range(120)), "1m", codec=opening.SD_VAE)
    assert encoded() == 0 and not (tmp_path / "plan" / "plan.json").exists()


def test_a_run_with_views_learns_from_them_and_resumes_exactly(train, vae, photos, cache):
    settings = {"preset": "modern", "data": photos, "codec": opening.SD_VAE, "image_size": 16}
    settings |= {"cooldown": None, "warmup_steps": 0, "max_steps": 4}
    plain, steady = train("plain", **settings), train("steady", latent_views=4, **settings)
    train(latent_views=4, **settings | {"max_steps": 2})
    shutil.rmtree(cache)
    runs = plain, steady, train(latent_views=4, **settings)
    plain, steady, resumed = (mdt_latent.load(run).state_dict() for run in runs)
    torch.testing.assert_close(resumed, steady, rtol=0, atol=0)
    (name,) = (key for key in plain if key.endswith("t_embedder.0.weight"))
    is_learnt = (steady[name] - plain[name])[:, -9:].abs().amax(0) > 1e-6
    assert is_learnt.tolist() == [True, False, True] + [False] * 6  # mirrored and zoomed


def test_each_run_names_what_the_shared_cache_skipped(train, tmp_path, capsys):
    data = save(tmp_path / "d", range(30))
    (data / "broken.png").write_text("no picture")
    for name in ("first", "second"):
        run = train(name, preset="modern", data=data, image_size=16, cooldown=None)
        assert not (run / "cache").exists()
        assert capsys.readouterr().err.count("skipped broken.png") == 1
        assert json.loads((run / "skipped.jsonl").read_text())["name"] == "broken.png"
        assert "broken.png" in (run / "report.html").read_text()
        assert History.read(run).counts["skipped_samples"] == 1


def test_runs_share_the_cache_and_outlive_it(train, encoded, photos, cache):
    settings = {"preset": "modern", "data": photos, "codec": opening.SD_VAE, "image_size": 16}
    settings |= {"cooldown": None, "max_pictures": 12, "augment_latents": True}
    steady = train("steady", max_steps=4, **settings)
    assert 12 <= encoded() < 20 and not (steady / "cache").exists()
    train(max_steps=2, **settings)
    assert encoded() == 0
    shutil.rmtree(cache)
    models = mdt_latent.load(steady), mdt_latent.load(train(max_steps=4, **settings))
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)

    train("all", **settings | {"max_pictures": None})
    encoded()
    save(photos / "a new class", [1, 2])
    train("more", condition="caption", text_encoder="demo", **settings | {"max_pictures": None})
    assert encoded() == 2


def test_a_picture_that_was_edited_stops_a_resume(train, tmp_path):
    (data := tmp_path / "d").mkdir()
    for level in range(4):
        Image.new("RGB", (16, 16), (level, 99, 0)).save(data / f"{level}.bmp")
    train(preset="modern", data=data, max_steps=1)
    Image.new("RGB", (16, 16), "white").save(data / "0.bmp")  # of the same size in bytes
    with pytest.raises(
        UserError, match=r"other samples than when this run began[\s\S]*--init-from"
    ):
        train(preset="modern", data=data, max_steps=2)


def test_a_run_keeps_its_own_cache_if_the_shared_one_cannot_be_written(train, photos, cache):
    cache.touch()
    assert len(Cache(train(preset="modern", data=photos, max_steps=1) / "cache")) == 20


def test_the_head_learns_what_the_means_do_not_show(train, tmp_path):
    (data := tmp_path / "d").mkdir()
    stripes = np.tile(np.array([[90, 160]], np.uint8), (15, 8))[:, :15]
    for number in range(4):
        Image.fromarray(stripes + 2 * number).save(data / f"{number}.png")
    settings = {"model.coarsening": 2, "source.pixel_art": False, "lr": 0.01, "max_steps": 60}
    run = train(preset="modern", data=data, **settings)
    assert read_yaml(run / "config.yaml")["noise_scale"] == 2
    pictures = mdt_latent.load(run).generate(num=4, steps=8).float()
    assert pictures.shape == (4, 1, 15, 15)
    assert (pictures[..., 1:14:2] - pictures[..., 0:14:2]).mean() == pytest.approx(70, abs=15)


def test_a_slow_decoder_gets_fewer_pictures(train, photos, make_vae):
    model = mdt_latent.load(train(preset="modern", data=photos, codec=make_vae()[0], image_size=16))
    assert model.affordable(100, 30) == 100
    model.codec().decode_flops = 2e11 / 16**2  # a second for each
    assert (model.affordable(100, 30), model.affordable(100, 0.1)) == (30, 1)
