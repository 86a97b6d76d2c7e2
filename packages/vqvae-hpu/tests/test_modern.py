"""The preset `modern`, with FSQ, and the continuous autoencoder."""

import shutil
from contextlib import chdir
from pathlib import Path

import diffusers
import pytest
import torch
from tiny import assert_same, metrics, weights

import vqvae_hpu
from gencore import UserError
from gencore.data import ImageTransform, open_source, scan
from gencore.settings import read_yaml, updated
from gencore_testing import assert_plain_torch, relative_error
from vqvae_hpu import Config
from vqvae_hpu.build import describe
from vqvae_hpu.commands import export
from vqvae_hpu.flags import Export
from vqvae_hpu.method.fsq import ScalarQuantizer


@pytest.fixture
def modern(photos, tmp_path):
    def train(name="run", **settings):
        usual = {"preset": "modern", "data": photos, "image_size": 16, "max_steps": 4}
        usual |= {"global_batch_size": 4, "sample_every": 0, "log_every": 1, "save_every": 2}
        return vqvae_hpu.train(Config.create(run_dir=tmp_path / name, **usual | settings))

    return train


def as_diffusers(run, kind):
    export(Export(model=str(run), out=str(run.parent / "out"), format="diffusers"))
    model, report = kind.from_pretrained(run.parent / "out", output_loading_info=True)
    assert not any(report.values())
    with chdir(run.parent / "out"):
        card, names = Path("README.md").read_text(), {}
        exec(card.split("```python")[1].split("```")[0], names)
    assert "library_name: diffusers" in card and names["images"].shape == (1, 3, 16, 16)
    return model.requires_grad_(False)


def images_of(folder):
    return next(scan(open_source(folder), ImageTransform(16), batch_size=8))["image"] / 127.5 - 1


def test_fsq_finds_the_nearest_code_and_penalises_only_what_lies_beyond_its_grid():
    torch.manual_seed(0)
    quantizer, latents = ScalarQuantizer((5, 4, 3), (4,), 0, 1), torch.randn(2, 3, 4, 4)
    nearest = torch.cdist(latents.flatten(2).mT, quantizer.embedding.weight[None]).argmin(2)
    assert torch.equal(quantizer(latents).tokens[0], nearest)
    assert quantizer(latents.clamp(-0.7, 0.7)).loss == 0 < quantizer(latents).loss


@pytest.mark.parametrize("scales", [(4,), (1, 2, 4)])
def test_it_learns_with_one_scale_and_with_several(modern, scales):
    run = modern(v_patch_nums=scales, max_steps=30, save_every=30, sample_every=30)
    errors = [row["pixel"] for row in metrics(run)]
    assert errors[-1] < 0.6 * errors[0]
    model, fresh = vqvae_hpu.load(run), ScalarQuantizer((9, 7, 5, 5, 5), scales, 0, 1)
    assert torch.equal(model.quantize.embedding.weight, fresh.embedding.weight)
    assert_plain_torch(model.requires_grad_().decoder, torch.randn(2, 5, 4, 4))


def test_a_vq_model_stands_for_the_light_tokenizer(modern, photos, tmp_path):
    run, images = modern(), images_of(photos)
    ours, theirs = vqvae_hpu.load(run), as_diffusers(run, diffusers.VQModel)
    (tokens,) = ours.encode(images).image
    assert len(tokens.unique()) > 4
    assert torch.equal(theirs.quantize(theirs.encode(images).latents)[2][2], tokens.flatten())
    assert relative_error(theirs(images).sample.clamp(-1, 1), ours.decode([tokens])) < 1e-4
    with pytest.raises(UserError, match="has no layers"):
        export(Export(model=str(run), out=str(tmp_path / "a.pth"), format="original"))


@pytest.mark.parametrize("preset", ["modern", "demo"])
def test_an_autoencoder_kl_has_our_latents_at_unit_variance(modern, photos, preset):
    sizes = {"model.ch": 32, "disc_num_layers": 1} if preset == "demo" else {}
    run = modern(preset=preset, continuous=True, max_steps=30, save_every=30, lr=2e-4, **sizes)
    ours, theirs, images = (
        vqvae_hpu.load(run),
        as_diffusers(run, diffusers.AutoencoderKL),
        images_of(photos),
    )
    posterior, (latents,) = theirs.encode(images).latent_dist, ours.encode(images).image
    assert relative_error(posterior.mode(), latents) < 1e-4
    assert relative_error(theirs.decode(latents).sample.clamp(-1, 1), ours.decode([latents])) < 1e-4
    assert relative_error(ours(images).vq_loss, posterior.kl().sum() / latents.numel()) < 1e-3
    assert (posterior.sample() * theirs.config.scaling_factor).std() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    "settings", [{}, {"continuous": True}, {"continuous": True, "nproc": 2, "sharding": "fsdp"}]
)
def test_both_resume_exactly(modern, settings):
    steady = weights(run := modern(**settings))
    shutil.rmtree(run / "checkpoints" / "step-00000004")
    (run / "model.safetensors").unlink()
    assert_same(weights(modern(**settings)), steady)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"continuous": True, "v_patch_nums": (2, 4)}, "2 scales"),
        ({"continuous": True, "model.levels": (3, 3)}, "no codes"),
        ({"entropy_weight": 1}, "entropy_weight"),
        ({"model.vocab_size": 64, "model.levels": (3, 3)}, "vocab_size"),
    ],
)
def test_what_cannot_work_is_refused(modern, settings, message):
    with pytest.raises(UserError, match=message):
        modern(**settings)


def test_a_typed_vocabulary_is_learnt_in_place_of_fsq(modern):
    run = modern(**{"model.vocab_size": 64}, revive_every=2)
    assert len(weights(run)["quantize.embedding.weight"]) == 64 and metrics(run)[1]["revived"]


def test_each_size_is_a_larger_network():
    config, counts = Config.create(data="x", time_budget="1h", image_size=32), []
    for rung, _ in [({}, 0), *config.LADDER]:
        with torch.device("meta"):
            model = vqvae_hpu.VQVAE(**describe(updated(config, rung).resolved()))
        counts.append(sum(p.numel() for p in model.parameters()))
    assert len(counts) > 2 and counts == sorted(set(counts))
    sizes = [updated(config, rung) for rung, _ in config.LADDER]
    assert all(s.disc_factor and s.perceptual_weight and not s.model.light for s in sizes)


def test_many_epochs_turn_on_augmentation_only_if_asked(modern):
    settings = {"source.max_samples": 2, "val_share": 0, "global_batch_size": 51}
    runs = [modern("auto", augment=None, **settings), modern("usual", **settings)]
    runs.append(modern("few", augment=None))
    assert [read_yaml(run / "config.yaml")["augment"] for run in runs] == [True, False, False]
    assert metrics(runs[0])[0]["pixel"] != metrics(runs[1])[0]["pixel"]
