"""Sampling, evaluating, exporting, preparing, and the same from Python."""

import importlib
import json
import sys

import pytest
import torch
from trainers import metrics, picture_folder, refused, run, same_bits, snapshot, weights


def sampled(trainer, model, folder, seed):
    out = folder / trainer.contract.get("sample_name", "out.png")
    run(
        trainer.command(
            trainer.sampler, model, "--out", out, "--seed", seed, *trainer.flags("sample")
        )
    )
    return out.read_bytes(), snapshot(folder)


def test_an_export_samples_what_its_run_samples(trainer, finished, tmp_path):
    export = tmp_path / "new folder" / "model.safetensors"
    run(trainer.command("export", finished, "--out", export, "--format", "safetensors"))
    assert same_bits(weights(export.parent), weights(finished))
    from_run = sampled(trainer, finished, tmp_path / "run", seed=1)
    assert sampled(trainer, export, tmp_path / "export", seed=1) == from_run
    assert sampled(trainer, export, tmp_path / "other", seed=2) != from_run


def test_the_original_format_is_safe_to_load_and_holds_the_weights(trainer, finished, tmp_path):
    out = tmp_path / "model.pt"
    export = trainer.command("export", finished, "--out", out, "--format", "original")
    if allowing := trainer.flags("allow_loss"):  # the tiny model has what the original's lacks
        refused(export, "cannot hold", "--allow-loss")
        assert not any(tmp_path.iterdir())
    run([*export, *allowing])

    def tensors(tree):
        if isinstance(tree, dict):
            return [tensor for item in tree.values() for tensor in tensors(item)]
        return [tree] if isinstance(tree, torch.Tensor) else []

    exported = {tensor.numpy().tobytes() for tensor in tensors(torch.load(out, weights_only=True))}
    ours = weights(finished)
    beside = tuple(trainer.flags("not_in_original"))
    assert [k for k in ours if ours[k].tobytes() not in exported and not k.startswith(beside)] == []


def test_eval_prints_one_object_and_fails_an_untrained_model(trainer, finished):
    result = run(trainer.command("eval", finished, *trainer.flags("eval")))
    assert 0 <= json.loads(result.stdout)["oracle_accuracy"] < 0.3


def test_evals_score_is_the_share_that_the_oracle_accepts(trainer, finished, call, monkeypatch):
    oracle, verdicts = importlib.import_module("gencore.demo.oracle"), []
    read = oracle._read

    def accept_three_in_four(cells):
        given = [(len(verdicts) + row) % 4 > 0 for row in range(len(cells))]
        verdicts.extend(given)
        return torch.tensor(given), read(cells)[1]

    monkeypatch.setattr(oracle, "_read", accept_three_in_four)
    monkeypatch.setattr(oracle, "_named_attributes", lambda text: [oracle._ANY] * 5)
    scores = json.loads(call(trainer.command("eval", finished, *trainer.flags("eval"))).out)
    assert verdicts and scores["oracle_accuracy"] == 0.75


def test_sampling_scoring_and_previews_all_go_through_generate(
    trainer, finished, call, tmp_path, monkeypatch
):
    def refuse(*_, **__):
        raise importlib.import_module("gencore").UserError("generate was called")

    pipeline = importlib.import_module(trainer.module).load(finished)
    assert not isinstance(pipeline, type(pipeline.network))
    monkeypatch.setattr(type(pipeline), "generate", refuse)
    commands = [
        trainer.command(trainer.sampler, finished, "--out", tmp_path, *trainer.flags("sample")),
        trainer.training(tmp_path / "run", "--max-steps", 1, "--sample-every", 1),
    ]
    if f"{trainer.name}-eval" in trainer.scripts:
        commands.append(trainer.command("eval", finished, *trainer.flags("eval")))
    for command in commands:
        assert "generate was called" in call(command, status=2).err


GENERATING = """
import importlib, json, sys, torch
package, model, conditions = sys.argv[1:]
pipeline = importlib.import_module(package).load(model)
if conditions:
    samples = pipeline.generate(*json.loads(conditions), steps=2)
else:  # it reconstructs
    samples = pipeline.generate(torch.zeros(1, 3, pipeline.image_size, pipeline.image_size))
modules = list(sys.modules)

from gencore.data import IndexedSource, StreamSource
kinds = IndexedSource.__subclasses__() + StreamSource.__subclasses__()
readers = [kind.__module__ for kind in kinds]
print(json.dumps({"count": len(samples), "modules": modules, "readers": readers}))
"""


def test_loading_and_generating_import_no_reader_of_data(trainer, finished):
    arguments = [trainer.module, finished, trainer.contract.get("generate", "")]
    found = json.loads(run([sys.executable, "-c", GENERATING, *arguments], fresh=True).stdout)
    assert found["count"] and f"{trainer.module}.pipeline" in found["modules"]
    folders = ("gencore.data.formats", "gencore.data.loader", "gencore.data.cache")
    assert [name for name in found["modules"] if name.startswith(folders)] == []
    assert [name for name in found["readers"] if name.startswith(trainer.module)] == []


def test_a_missing_or_foreign_model_is_refused(trainer, tmp_path):
    refused(trainer.command("eval", tmp_path / "absent"), tmp_path / "absent")
    (tmp_path / "notes.pt").write_text("not a checkpoint")
    package = importlib.import_module(trainer.module)
    user_error = importlib.import_module("gencore").UserError
    torch.save({"weight": torch.zeros(2)}, tmp_path / "other.pt")
    for name in ("notes.pt", "other.pt"):
        with pytest.raises(user_error, match=name):
            package.load(tmp_path / name)


def test_python_users_load_and_train(trainer, finished, tmp_path):
    package = importlib.import_module(trainer.module)
    before = package.load(finished).state_dict()
    settings = importlib.import_module("gencore.settings")
    flags = trainer.training_flags(tmp_path, "--max-steps", 1, "--init-from", finished, "--seed", 7)
    assert package.train(settings.parse_training(package.Config, list(map(str, flags)))) == tmp_path
    after = package.load(tmp_path).state_dict()
    # One small step from the given weights, not from this seed's random ones.
    assert before.keys() == after.keys()
    largest = max(
        (name for name in before if name.endswith("weight")), key=lambda n: before[n].numel()
    )
    assert torch.cosine_similarity(before[largest].flatten(), after[largest].flatten(), 0) > 0.9


def test_a_folder_of_pictures_trains_with_and_without_preparing(trainer, tmp_path):
    data = picture_folder(tmp_path / "my data", 12)
    (data / "dogs" / "broken.jpg").write_text("<html>404</html>")
    (data / "dogs" / "broken.txt").write_text("lost")
    accepting = ["--source.max-bad-share", 0.2]

    def train(run_dir, source):
        flags = ["--preset", "demo", "--data", source, "--max-steps", 4, *accepting]
        result = run(trainer.training(run_dir, *flags))
        assert len(metrics(run_dir)) == 4
        return result

    assert "broken.jpg" in train(tmp_path / "direct", data).stderr
    assert "broken.jpg" in (tmp_path / "direct" / "report.html").read_text()
    if f"{trainer.name}-prepare" in trainer.scripts:
        flags = [
            flag.replace("{run}", str(tmp_path / "direct")) for flag in trainer.flags("prepare")
        ]
        out = tmp_path / "prepared"
        result = run(trainer.command("prepare", *flags, *accepting, "--data", data, "--out", out))
        assert "broken.jpg" in result.stderr
        if trainer.contract.get("trains_on_prepared", True):
            train(tmp_path / "cached", out)
        else:
            assert len(importlib.import_module("gencore.data").Cache(out)) == 12
