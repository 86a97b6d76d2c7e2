"""The preset `modern`, the multistep sampler, and rates that follow the run's length."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mdt_latent
from gencore import UserError
from gencore.settings import read_yaml, updated
from mdt_latent import Config
from mdt_latent.commands import export, sample
from mdt_latent.data import open as opening
from mdt_latent.evaluate import evaluate
from mdt_latent.flags import Evaluate, Export, Sample
from mdt_latent.method.conv_dit import ConvDiT
from mdt_latent.method.sampler import ancestral_solve, sigma_schedule
from mdt_latent.presets import FOR_LATENTS

SHARDS = Path(__file__).parent / "shards"


@pytest.fixture
def modern(train, photos):
    def run(name="run", **settings):
        return train(name, **{"preset": "modern", "data": photos, "image_size": 16} | settings)

    return run


def column(run, key):
    return [json.loads(line)[key] for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_it_learns_the_classes_and_exports_only_where_it_fits(modern, tmp_path):
    run = modern(max_steps=60, global_batch_size=16, sample_every=60)
    export(Export(model=str(run), out=str(tmp_path / "a.safetensors")))
    images = mdt_latent.load(tmp_path / "a.safetensors").generate([0, 1], num=4, steps=10)
    dark, light = images.view(2, -1).float().mean(1)
    assert dark < 80 and light > 170  # the real ones have 30 and 220
    with pytest.raises(UserError, match="ConvDiT"):
        export(Export(model=str(run), out=str(tmp_path / "b.pt"), format="original"))


@pytest.mark.parametrize("sharding", [None, "ddp", "fsdp"])
def test_it_resumes_exactly_with_augmentation(modern, sharding):
    settings = {"augment": True, "cooldown": None, "model.coarsening": 2}
    if sharding:  # a second start of two ranks would add little but time
        assert len(column(modern(nproc=2, sharding=sharding, **settings), "flow")) == 3
        return
    modern("broken", max_steps=2, **settings)
    runs = [modern(name, max_steps=4, **settings) for name in ("broken", "steady")]
    torch.testing.assert_close(*(mdt_latent.load(r).state_dict() for r in runs), rtol=0, atol=0)
    assert column(runs[0], "loss") != column(
        modern(max_steps=4, **settings | {"augment": False}), "loss"
    )


def test_many_epochs_augment_latents_and_never_pixels(modern, make_vae):
    vae = make_vae()[0]
    for codec, batch, expected in ((vae, 250, False), (vae, 251, True), ("pixels", 252, False)):
        few = {"source.max_samples": 2, "max_steps": 2, "global_batch_size": batch}
        settings = read_yaml(modern(str(batch), codec=codec, **few) / "config.yaml")
        assert (settings["augment_latents"], settings["augment"]) == (expected, False)


def test_repa_learns_the_teachers_features_and_fine_tuning_drops_it(modern, tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    sizes = Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    Dinov2Model(sizes).save_pretrained(tmp_path / "teacher")
    run = modern(repa=str(tmp_path / "teacher"), max_steps=20)
    alignment = column(run, "alignment")
    assert alignment[-1] < 0.8 * alignment[0]

    before, after = map(mdt_latent.load, (run, modern("tuned", init_from=run, lr=0)))
    assert after.projector is None and torch.equal(before.generate(), after.generate())


def test_the_loaded_model_decides_the_architecture_and_lowers_the_rate(modern, train, photos):
    first = modern("first", cooldown=None)
    tuned = modern("tuned", init_from=first, cooldown=None)
    assert column(tuned, "lr")[-1] == pytest.approx(column(first, "lr")[-1] / 5)
    assert isinstance(mdt_latent.load(train("a", data=photos, init_from=first)).network, ConvDiT)
    dit = train("dit", data=photos)
    for steps in (1, 2):  # the second resumes
        model = mdt_latent.load(modern("b", init_from=dit, max_steps=steps, sample_every=2))
        assert isinstance(model.network, mdt_latent.DiT) and model.space.sigma_min == 0.5


def test_above_64_px_it_takes_the_pretrained_codec(photos, make_vae, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(opening, "SD_VAE", make_vae()[0])
    settings = {"image_size": 68, "max_steps": 1, "global_batch_size": 1, "sample_every": 0}
    config = Config.create(preset="modern", data=photos, run_dir=tmp_path / "run", **settings)
    model = mdt_latent.load(mdt_latent.train(config))
    assert (model.input_size, model.patch_size) == (34, 4)
    assert f"codec {opening.SD_VAE}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "routed"}, "every token"),
        ({"mask_ratio": 0.5}, "every token"),
        ({"augment_latents": True}, "an autoencoder's latents"),
        ({"latent_views": 2}, "an autoencoder's latents"),
        ({"preset": "small", "model.coarsening": 2}, "needs conv_dit"),
        ({"eval.churn": 1}, "takes no `churn`"),
        ({"preset": "small", "augment": True}, "conv_dit"),
        ({"data": SHARDS, "image_size": 64, "repa": "any"}, "only latents"),
    ],
)
def test_what_cannot_work_is_refused(modern, settings, message):
    with pytest.raises(UserError, match=message):
        modern(**settings)


def test_each_size_is_a_larger_network_unless_a_size_is_typed():
    config, counts = Config.create(data="x", time_budget="1h"), []
    for rung, _ in [({}, 0), *config.LADDER]:
        sizes = vars(updated(config, rung).model)
        with torch.device("meta"):
            model = ConvDiT(**{k: sizes[k] for k in ("depth", "hidden_size", "num_heads")})
        counts.append(sum(p.numel() for p in model.parameters()))
    assert counts == sorted(set(counts)) and counts[0] < 1e6 < 4e8 < counts[-1]
    assert config.choose_size and not config.is_typed(*Config.SIZES)
    assert Config.create(data="x", time_budget="1h", backbone="DiT-S/2").is_typed(*Config.SIZES)


def test_smalls_cooldown_follows_the_length_unless_it_is_typed():
    def rates(**settings):
        config = Config.create(data="x", lr=1, max_steps=400, **settings)
        return [config.learning_rate(step) for step in (200, 300, 400)]

    assert rates() == pytest.approx([1, 0.525, 0.05])
    assert rates(cooldown=(100, 300)) == pytest.approx([0.525, 0.05, 0.05])
    assert rates(cooldown=None) == [1, 1, 1]


def test_edms_functions_refuse_it_and_take_a_loaded_dit(modern, train):
    noise, labels = (
        torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(4)),
        torch.tensor([1]),
    )
    model = mdt_latent.load(modern())
    for network in (model, model.network):
        with pytest.raises(UserError, match="preset modern"):
            mdt_latent.heun_sample(network, noise, labels)
        with pytest.raises(UserError, match="preset modern"):
            mdt_latent.denoise(network, noise, torch.ones(1), labels)
    dit = mdt_latent.load(train("dit", **{"eval.churn": 0}))
    space = {key: getattr(dit.space, key) for key in ("sigma_data", "sigma_min", "sigma_max")}
    latents = mdt_latent.heun_sample(dit, noise, labels, num_steps=2, cfg_scale=2, **space)
    assert torch.equal(latents, dit.generate(1, seed=4, decode=False))


def test_both_samplers_solve_the_same_equation(train):
    model = mdt_latent.load(train(**{"eval.churn": 0}))
    heun, few, many = (
        model.generate(num=2, sampler=sampler, steps=steps).float()
        for sampler, steps in (("heun", 40), ("ipndm", 2), ("ipndm", 40))
    )
    assert (many - heun).abs().mean() < 0.05 * (few - heun).abs().mean()


def test_the_sampler_of_latents_keeps_the_spread_of_brightness():
    spread = 10  # of the mean of a photograph's latents, as one coordinate of an orthonormal basis
    steps, *levels = (FOR_LATENTS[key] for key in ("eval.num_steps", "sigma_min", "sigma_max"))
    sigmas, mean = sigma_schedule(steps, *levels).tolist(), 0.5
    start, *noise = torch.randn(steps + 1, 100_000, generator=torch.manual_seed(0))

    def exact(x, sigma):
        return mean + (x - mean) * spread**2 / (spread**2 + sigma**2)

    end = ancestral_solve(exact, sigmas[0] * start, sigmas, noise) / spread
    assert 0.95 < end.std() < 1.01 and end.mean() == pytest.approx(mean / spread, abs=0.02)


def test_an_ancestral_picture_depends_on_its_seed_alone(modern):
    model = mdt_latent.load(modern())
    draw = partial(model.generate, 0, sampler="ancestral", steps=5, decode=False)
    torch.testing.assert_close(draw(num=3, seed=7)[2:], draw(seed=9))
    noise = torch.zeros(1, *model.latent_shape)
    assert not torch.allclose(draw(noise=noise, seed=1), draw(noise=noise, seed=2), atol=0.01)


def test_a_guidance_of_1_is_none_of_any_kind(modern, tmp_path):
    run = modern(max_steps=10, **{"eval.features": "demo", "eval.reference_count": 4})
    model, scoring = mdt_latent.load(run), {"model": str(run), "num": 8, "copies": False}
    plain = model.generate(0, guidance=1, internal_guidance=1)
    assert torch.equal(model.generate(0, guidance=1), plain)
    assert not torch.equal(model.generate(0, guidance=1, internal_guidance=2), plain)
    sample(Sample(model=str(run), out=str(tmp_path / "a"), classes=("0",), num=1, guidance=1))
    assert np.array_equal(Image.open(tmp_path / "a/000000-class0.png"), plain[0].permute(1, 2, 0))
    scores = evaluate(Evaluate(guidance=(1,), **scoring))
    assert scores == evaluate(Evaluate(guidance=(1,), internal_guidance=1, **scoring))
    assert scores["reference_count"] == scores["sample_count"] == 8
