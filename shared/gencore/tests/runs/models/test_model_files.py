import argparse
import os

import pytest
import torch
from safetensors.torch import save_file
from toy_trainer import Crash, assert_same, crash_at, toy_model, train

from gencore.commands import ExportFlags, write_export
from gencore.errors import UserError
from gencore.runs import (
    SavedModel,
    load_weights,
    read_model,
    read_torch_file,
    write_model,
    write_torch_file,
)
from gencore.runs.models import saved_model


@pytest.fixture
def export(tmp_path):
    path = tmp_path / "toy.safetensors"
    write_model(SavedModel("toy", {"w": torch.ones(9)}, {}), path)
    return path


def test_a_model_file_round_trips_with_tied_and_transposed_weights(tmp_path):
    weight = torch.arange(6.0).view(2, 3)
    tensors = {"a": weight, "tied": weight, "turned": weight.T}
    write_model(SavedModel("toy", tensors, {"name": "é"}, {"lr": 0.1}, 7), tmp_path / "m")
    model = read_model(tmp_path / "m", "toy")
    assert_same(model.tensors, tensors)
    assert (model.description, model.config, model.step) == ({"name": "é"}, {"lr": 0.1}, 7)


def test_a_run_folder_gives_its_newest_average(tmp_path):
    weights = train(tmp_path, max_steps=2)
    for place in ("", "model.safetensors", "checkpoints/step-00000002"):
        assert_same(read_model(tmp_path / place, "toy").tensors, weights)
    with pytest.raises(Crash):
        train(tmp_path, crash_at(5))
    assert read_model(tmp_path, "toy").step == 4


def test_wrong_model_files_are_refused(export, monkeypatch):
    with pytest.raises(UserError, match="does not exist"):
        read_model(export.with_name("other"), "toy")
    with pytest.raises(UserError, match="holds a toy model"):
        read_model(export, "other")
    with monkeypatch.context() as older, pytest.raises(UserError, match=r"format 1\. Upgrade"):
        older.setattr(saved_model, "FORMAT", 0)
        read_model(export, "toy")
    export.write_bytes(export.read_bytes()[:-4])
    with pytest.raises(UserError, match="damaged"):
        read_model(export, "toy")


def test_an_export_never_replaces_its_origin(export):
    folder, saved, before = export.parent, read_model(export, "toy"), export.read_bytes()
    for out, origin in ((export, export), (folder / "model.safetensors", folder), (folder, export)):
        with pytest.raises(UserError, match="--out"):
            write_export(ExportFlags(model=str(origin), out=str(out)), saved, saved.tensors)
    assert export.read_bytes() == before


def test_weights_that_do_not_fit_are_named():
    with pytest.raises(UserError, match=r"0.weight has shape \[6, 3\], not \[5, 3\]"):
        load_weights(toy_model(5), toy_model(6).state_dict(), "x")
    with pytest.raises(UserError, match="extra is not expected"):
        load_weights(toy_model(), {**toy_model().state_dict(), "extra": torch.ones(1)}, "x")


def test_foreign_checkpoints_are_read(tmp_path):
    weights, flags = {"w": torch.ones(2)}, argparse.Namespace(lr=0.1)
    write_torch_file({**weights, "args": flags}, tmp_path / "zip")
    torch.save(weights, tmp_path / "legacy", _use_new_zipfile_serialization=False)
    save_file(weights, tmp_path / "safe")
    for name in ("zip", "legacy", "safe"):
        assert read_model(tmp_path / name, "toy") is None
        assert_same(read_torch_file(tmp_path / name)["w"], weights["w"])
    assert read_torch_file(tmp_path / "zip")["args"] == flags


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4])
def test_code_in_a_torch_file_is_refused_and_not_run(tmp_path, zipped, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    torch.save({"w": MakesFolder()}, tmp_path / "x.pt", **options)
    with pytest.raises(UserError, match="could run code" if protocol == 2 else "protocol 4"):
        read_torch_file(tmp_path / "x.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", [b"", b"<html>404</html>", b"PK\3\4cut"])
def test_files_that_are_no_checkpoints(tmp_path, content):
    (tmp_path / "x.pt").write_bytes(content)
    with pytest.raises(UserError, match="not a checkpoint"):
        read_torch_file(tmp_path / "x.pt")
