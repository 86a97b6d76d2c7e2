"""The loop does what the original's does, and the model learns."""

import copy
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import prior
from gencore import UserError
from gencore.data import Batches, DataOptions
from gencore.processes import World
from gencore.runs import SavedModel, write_model
from gencore_testing import relative_error
from prior import flags as arguments
from prior.commands import export
from prior.data.embedding_space import EmbeddingSpace
from prior.data.pairs import open_pairs
from prior.evaluate import evaluate
from prior.pipeline import describe

CHECKPOINT = Path(__file__).parent / "checkpoints" / "prior_v1.pt"


def test_the_loop_equals_a_plain_one(train):
    settings = {"lr": 0.01, "warmup_updates": 3, "ema_start": 4, "ema_decay": 0.5}
    run_dir = train(max_steps=6, max_grad_norm=0.3, text_dropout=0.5, **settings)

    world = World()
    pairs = open_pairs(None, DataOptions(), EmbeddingSpace(), world)
    batches = Batches(pairs.source, pairs.training_transform(), world, global_batch_size=8, seed=0)
    world.seed(0)
    model = prior.PriorModel(*pairs.widths(), hidden_dim=16, time_dim=32, num_blocks=3)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, 7):
        world.seed(0, step, 0)
        image, text = pairs.embed(next(batches)[0])
        t, kept = 1 - torch.rand(8), torch.rand(8) >= 0.5
        noise = torch.randn_like(image)
        predicted = model(prior.add_noise(image, t, noise), t, text * kept[:, None])
        optimizer.zero_grad()
        (predicted - noise).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.param_groups[0]["lr"] = 0.01 * min((step - 1) / 3, 1)
        optimizer.step()
        if step < 4:
            average = copy.deepcopy(model.state_dict())
        else:
            average = {key: (average[key] + value) / 2 for key, value in model.state_dict().items()}
    actual = prior.load(run_dir).state_dict()
    assert max(relative_error(actual[key], average[key]) for key in average) < 1e-4


def test_the_demo_learns_to_follow_its_captions(train):
    settings = {"model.hidden_dim": 128, "global_batch_size": 128, "source.max_samples": 1300}
    run_dir = train(max_steps=400, log_every=400, cache=True, **settings)
    scores = evaluate(arguments.Evaluate(model=str(run_dir), num=300, steps=20))
    assert scores["oracle_accuracy"] > 0.9 > 0.05 > scores["oracle_accuracy_baseline"]
    assert scores["loss"] < scores["loss_baseline"]
    assert scores["cosine"] > 0.8 > 0.3 > max(scores["cosine_baseline"], scores["cosine_of_mean"])
    assert scores["recall_at_5"] >= scores["recall_at_1"] > 10 * scores["recall_at_1_baseline"]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_float32(train, precision):
    def losses(run_dir):
        lines = (run_dir / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line)["loss"] for line in lines]

    half, full = losses(train("half", precision=precision)), losses(train("full"))
    assert half != full and half == pytest.approx(full, rel=0.02)


def test_the_model_compiles_to_one_graph():
    torch.manual_seed(0)
    model = prior.PriorModel(8, 6, 16, 5, 2)
    inputs = torch.randn(3, 8), torch.rand(3), torch.randn(3, 6)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.allclose(compiled(*inputs), model(*inputs))


def test_init_from_takes_the_originals_weights_and_sizes(train, tmp_path):
    for name in ("img_emb", "text_emb"):
        (tmp_path / "data" / name).mkdir(parents=True)
        np.save(tmp_path / "data" / name / f"{name}_0.npy", np.eye(32))
    for typed, conflict in [
        ({"normalize": True}, "False, not True"),
        ({"model.time_dim": 32}, "32"),
    ]:
        with pytest.raises(UserError, match=f"{next(iter(typed))}`.*{conflict}"):
            train(init_from=CHECKPOINT, **typed)
    with pytest.raises(UserError, match="raw embeddings"):
        train(data=tmp_path / "data", preset="small", init_from=CHECKPOINT)
    with pytest.raises(UserError, match="widths 32 and 32"):
        train(init_from=CHECKPOINT)

    torch.manual_seed(0)
    start = prior.PriorModel(64, hidden_dim=24, time_dim=6, num_blocks=1).state_dict()
    torch.save({"state_dict": {}, "ema_state_dict": start}, tmp_path / "prior_v1.pt")
    run_dir = train(init_from=tmp_path / "prior_v1.pt", max_steps=1)  # the first rate is 0
    assert all(map(torch.equal, prior.load(run_dir).state_dict().values(), start.values()))
    (tmp_path / "prior_v1.pt").unlink()  # a resumed run no longer needs it
    assert prior.load(train(init_from=tmp_path / "prior_v1.pt", max_steps=2)).hidden_dim == 24


def test_unequal_widths_cannot_be_exported_for_the_original(tmp_path):
    model = prior.PriorModel(8, 6, 16, 4, 1)
    write_model(
        SavedModel("prior", model.state_dict(), describe(model.sizes(), EmbeddingSpace())),
        tmp_path / "m",
    )
    with pytest.raises(UserError, match="one width"):
        export(
            arguments.Export(model=str(tmp_path / "m"), out=str(tmp_path / "x"), format="original")
        )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_resume_is_exact_on_a_gpu(train, precision):
    settings = {"device": "cuda", "precision": precision}
    train("resumed", max_steps=4, **settings)
    runs = [train(name, max_steps=8, **settings) for name in ("resumed", "steady")]
    assert all(map(torch.equal, *(prior.load(run).state_dict().values() for run in runs)))


def test_an_export_that_would_drop_the_normalisation_must_be_allowed(train, tmp_path):
    flags = {"model": str(train(normalize=True)), "out": str(tmp_path / "x"), "format": "original"}
    with pytest.raises(UserError, match=r"normalised.*--allow-loss"):
        export(arguments.Export(**flags))
    assert not (tmp_path / "x").exists()
    export(arguments.Export(**flags, allow_loss=True))
    assert torch.load(tmp_path / "x").keys() == prior.load(flags["model"]).state_dict().keys()


def test_a_seed_gives_one_embedding_in_any_batch(train):
    model = prior.load(train())
    five = model.generate("a circle", num=5, seed=3, steps=4)
    assert not torch.allclose(five[0], five[1])
    later = model.generate("a circle", num=4, seed=4, steps=4, batch_size=3)
    torch.testing.assert_close(five[1:], later, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("typed", "shown"), [({}, [6, 10, 15]), ({"eval_every": 2}, None)])
def test_frequent_validation_is_all_logged_but_shown_once_per_log_step(
    train, monkeypatch, capsys, typed, shown
):
    monkeypatch.setitem(prior.Config.PRESETS["demo"], "eval_every", 2)  # as a plan would set it
    run_dir = train(max_steps=15, log_every=5, val_samples=8, **typed)
    rows = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    measured = [row["step"] for row in rows if "val_loss" in row]
    assert measured == [2, 4, 6, 8, 10, 12, 14, 15]
    said = re.findall(r"^step (\d+)  val_loss", capsys.readouterr().err, re.MULTILINE)
    assert [*map(int, said)] == (shown or measured)
