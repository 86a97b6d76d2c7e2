"""The loop does what the original's sets out to, alone and on two ranks."""

import inspect
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tiny import SHAPE, TINY, assert_same, metrics, weights

import vqvae_hpu
from gencore.data import Batches, DataOptions
from gencore.processes import World, on_every_rank, open_world
from gencore.runs.checkpoints.rotation import Checkpoints, list_checkpoints
from gencore_testing import relative_error
from vqvae_hpu.build import describe
from vqvae_hpu.data.open import open_dataset
from vqvae_hpu.method.code_revival import Codebooks


def flat(state, prefix=""):
    names = [name for name in sorted(state) if name.startswith(prefix) and "weight" in name]
    return torch.cat([state[name].flatten() for name in names])


def test_the_loop_equals_a_plain_one(train):
    settings = {"optimizer": "sgd", "lr": 0.05, "max_grad_norm": None, "revive_every": 0}
    settings |= {"lr_warmup_steps": 0.25, "disc_start": 0.5, "accumulation": 2, "code_std": 1}
    run_dir = train(identity_init=False, **settings)

    world, config = World(), vqvae_hpu.Config.create(**TINY)
    data = open_dataset(None, DataOptions(), 16, masks=False)
    batches = Batches(
        data.source, data.training_transform(flips=True), world, global_batch_size=4, seed=0
    )
    world.seed(0)
    gan = vqvae_hpu.VQGAN(describe(config), 2, 0.1, 1, 1, 0, 8, 1, pixel_loss="l2", pixel_weight=4)
    parts = {"": gan.vqvae, "discriminator.": gan.discriminator}
    start = {
        k: v.clone() for prefix in parts for k, v in parts[prefix].state_dict(prefix=prefix).items()
    }
    g, d = (
        torch.optim.SGD(m.parameters(), momentum=0.9, weight_decay=1e-4) for m in parts.values()
    )
    for step, factor in enumerate([0, 1, 2 / 3, 1 / 3]):
        g.param_groups[0]["lr"] = d.param_groups[0]["lr"] = 0.05 * factor
        gan.zero_grad()
        for images in (next(batches)[0]["image"] / 127.5 - 1).chunk(2):
            loss = gan.generator_loss(images, None, step)
            total = loss.total + gan.discriminator_loss([images], loss.output[:1], step).total
            (total / 2).backward()
        g.step()
        d.step()
    for prefix, module in parts.items():
        names = module.state_dict(prefix=prefix)
        ours, before = (flat({k: state[k] for k in names}) for state in (weights(run_dir), start))
        assert relative_error(ours - before, flat(names) - before) < 1e-3
    assert ["d_loss" in row for row in metrics(run_dir)] == [False, False, True, True]


def test_dead_codes_move_onto_the_data_and_live_ones_stay():
    torch.manual_seed(0)
    model = vqvae_hpu.VQVAE(**SHAPE)
    quantizer, codes = model.quantize, model.quantize.embedding.weight.data
    codes[4:] += 100
    before = codes.clone()
    model(torch.randn(2, 3, 16, 16))
    live = quantizer.recent_hits > 0
    assert Codebooks(model).revive(seed=0, step=1) == (~live).sum() >= 28
    assert_same(codes[live], before[live])
    gaps = torch.cdist(codes[~live], quantizer.recent_queries).amin(1)
    assert (gaps < 0.2 * codes[~live].norm(dim=1)).all()
    assert not quantizer.recent_hits.any()


def test_codes_revived_from_one_vector_do_not_tie():
    """Between equal codes, rounding would choose, and it differs by sharding and processor."""
    torch.manual_seed(0)
    model = vqvae_hpu.VQVAE(**SHAPE)
    model.quantize.recent_queries = torch.ones(1, 4)
    assert Codebooks(model).revive(seed=0, step=1) == 32
    assert torch.pdist(model.quantize.embedding.weight).min() > 0.01


def test_revival_brings_a_collapsed_codebook_back(train):
    settings = {"code_std": 5, "max_steps": 10, "sample_every": 10, "val_samples": 32}
    off, on = (metrics(train(str(n), revive_every=n, **settings))[-1] for n in (0, 3))
    assert on["codebook_usage"] > max(0.5, 2 * off["codebook_usage"])


def test_epochs_set_the_length_the_saves_and_the_validations(train, photos, capsys):
    settings = {"num_epochs": 3, "save_interval": "epoch", "val_interval": 2, "keep_last": 0}
    run_dir = train(data=photos, **settings)
    assert list(list_checkpoints(run_dir / "checkpoints")) == [2, 4, 6]
    assert [row["step"] for row in metrics(run_dir) if "psnr" in row] == [4, 6]
    assert "Validating on training images" in capsys.readouterr().err


def test_the_average_is_exported_and_validated_and_resumes_exactly(train):
    settings = {"lr_scheduler": "constant", "lr": 0.01, "sample_every": 1, "val_samples": 2}
    each = [weights(train("plain", max_steps=steps, **settings)) for steps in (1, 2)]
    train("resumed", max_steps=1, ema_decay=0.1, **settings)
    first = weights(train("first", max_steps=1, ema_decay=0.1, **settings))
    runs = [train(name, max_steps=2, ema_decay=0.1, **settings) for name in ("resumed", "steady")]
    assert_same(*map(weights, runs))
    name = "decoder.conv_out.weight"
    assert not torch.equal(first[name], each[0][name])
    torch.testing.assert_close(weights(runs[1])[name], 0.1 * first[name] + 0.9 * each[1][name])
    averaged, plain = metrics(runs[1])[-1], metrics(runs[1].with_name("plain"))[-1]
    assert averaged["loss"] == plain["loss"] and averaged["psnr"] != plain["psnr"]


def test_extending_a_run_keeps_its_discriminator_in_play(train):
    train(disc_start=0.5)
    assert all("d_loss" in row for row in metrics(train(disc_start=0.5, max_steps=12))[2:])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_float32(train, precision):
    settings = {"max_steps": 1, "disc_start": 0, "global_batch_size": 1}
    half, full = (metrics(train(p, precision=p, **settings))[0] for p in (precision, "fp32"))
    assert half["loss"] != full["loss"]
    for name in ("nll", "d_weight", "d_loss"):
        assert half[name] == pytest.approx(full[name], rel=0.1)


def test_a_skipped_batch_leaves_nothing_behind(train, monkeypatch):
    factors = iter([1, 1, math.nan, 1])

    def spoiled(batch):
        return (batch["image"] / 127.5 - 1) * next(factors), None

    monkeypatch.setitem(inspect.unwrap(vqvae_hpu.train).__globals__, "images_and_masks", spoiled)
    run_dir = train(skip_nonfinite=1)
    assert metrics(run_dir)[-1]["skipped_updates"] == 2
    assert all(tensor.isfinite().all() for tensor in weights(run_dir).values())


@on_every_rank
def on_two_ranks(config):
    """Runs of each sharding, whole and resumed. Returns whether the ranks agreed at each save."""
    agreements, save = [], Checkpoints.save

    def compare_and_save(self, *arguments, **options):
        state = {**self._parts["codebooks"].state_dict()}
        state |= dict(self._parts["discriminator"].named_parameters())
        state |= {
            k: v for k, v in self._parts["vqvae"].state_dict().items() if type(v) is torch.Tensor
        }
        sums = world.gather({name: tensor.double().sum().item() for name, tensor in state.items()})
        agreements.append(sums[0] == sums[1])
        save(self, *arguments, **options)

    Checkpoints.save = compare_and_save
    with open_world(config) as world:
        for sharding in ("ddp", "fsdp"):
            for name, steps in [("steady", 6), ("resumed", 4), ("resumed", 6)]:
                run_dir = f"{config.run_dir}/{sharding}-{name}"
                changes = {"sharding": sharding, "max_steps": steps, "run_dir": run_dir}
                vqvae_hpu.train(replace(config, sample_every=5 * (name == "steady"), **changes))
    return agreements


def test_two_ranks_agree_and_resume_exactly_with_accumulation(tmp_path):
    settings = {"nproc": 2, "accumulation": 2, "mask_mode": "filtered", "code_std": 1}
    settings |= {"lr_scheduler": "constant", "optimizer": "sgd", "v_patch_nums": (1, 2, 4)}
    config = vqvae_hpu.Config.create(run_dir=tmp_path, **TINY | settings)
    assert on_two_ranks(config) == [True] * 6
    runs = {path.name: weights(path) for path in Path(tmp_path).glob("*-*")}
    for sharding in ("ddp", "fsdp"):
        assert_same(runs[f"{sharding}-resumed"], runs[f"{sharding}-steady"])
    assert relative_error(flat(runs["fsdp-steady"]), flat(runs["ddp-steady"])) < 1e-5
    rows = metrics(tmp_path / "fsdp-steady")
    assert rows[2]["revived"] > 0
    assert rows[-1]["psnr"] == pytest.approx(metrics(tmp_path / "ddp-steady")[-1]["psnr"], abs=0.01)
    # Each rank codes one image at a time, and the counts are of both.
    assert runs["ddp-steady"]["quantize.ema_vocab_hit_SV"][-1].sum() == pytest.approx(32, rel=0.3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_resume_is_exact_on_a_gpu(train, precision):
    settings = {"device": "cuda", "precision": precision, "lr_scheduler": "constant"}
    train("resumed", **settings)
    assert_same(*(weights(train(name, max_steps=8, **settings)) for name in ("resumed", "steady")))
