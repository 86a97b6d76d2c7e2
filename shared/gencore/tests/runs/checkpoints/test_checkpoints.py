import errno
import json
import math
import os
import tempfile
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from toy_trainer import assert_same

from gencore.errors import RunError, UserError
from gencore.processes import World
from gencore.runs.checkpoints import format as disk
from gencore.runs.checkpoints.rotation import Checkpoints, list_checkpoints, newest_whole


class Part:
    def __init__(self, state=None):
        self.state = {"w": torch.arange(64.0)} if state is None else state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def save(folder, steps, part=None, keep_last=0, kept=()):
    checkpoints = Checkpoints(folder, World(), {"part": part or Part()}, keep_last)
    try:
        for step in steps:
            checkpoints.save(step, {}, keep=step in kept)
        checkpoints.wait()
    finally:
        checkpoints.close()
    return checkpoints


def restored(folder):
    part = Part({})
    Checkpoints(folder, World(), {"part": part}, 0).restore(newest_whole(folder))
    return part.state


def test_every_kind_of_value_comes_back_from_tensor_and_json_files(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_FILE_BYTES", 100)
    tensors = {
        "large": torch.arange(64.0).view(8, 8).T,
        "half": torch.arange(40).bfloat16(),
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 2),
        "nested": [{"a.b": torch.tensor([True, False])}],
    }
    plain = {"text": "é", "none": None, "big": 2**100, "list": [0.1, {}]}
    save(tmp_path, [1], Part({"tensors": tensors, "plain": plain}))
    state = restored(tmp_path)
    assert_same(state["tensors"], tensors)
    assert state["plain"] == plain
    files = list((tmp_path / "step-00000001").iterdir())
    assert sum(file.suffix == ".safetensors" for file in files) > 1
    for file in files:  # nothing is a pickle
        assert load_file(file) if file.suffix == ".safetensors" else json.loads(file.read_text())


@settings(derandomize=True, max_examples=15, deadline=None, database=None)
@given(
    st.dictionaries(
        st.integers(1, 20) | st.integers(10**8 - 2, 10**8 + 2), st.booleans(), max_size=6
    ),
    st.integers(0, 3),
)
def test_rotation_leaves_the_newest_and_the_marked(marks, keep_last):
    steps, kept = sorted(marks), {step for step in marks if marks[step]}
    newest = steps[::-1][:keep_last] if keep_last else steps
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder), steps, keep_last=keep_last, kept=kept)
        assert list(list_checkpoints(Path(folder))) == sorted({*newest, *kept})
        assert len(os.listdir(folder)) == len({*newest, *kept})


def test_rotation_spares_what_users_mark_or_add(tmp_path):
    save(tmp_path, [1, 2])
    (tmp_path / "step-00000001" / "keep").touch()
    (tmp_path / "step-00000002-best").mkdir()
    (tmp_path / "step-0").touch()
    save(tmp_path, [3], keep_last=1)
    assert sorted(os.listdir(tmp_path)) == [
        "step-0", "step-00000001", "step-00000002-best", "step-00000003"
    ]  # fmt: skip
    assert disk.find_damage(tmp_path / "step-00000001") is None


def cut(file):
    file.write_bytes(file.read_bytes()[:-9])


def flip(file):
    raw = bytearray(file.read_bytes())
    raw[-9] ^= 1
    file.write_bytes(raw)


@pytest.mark.parametrize("harm", [cut, flip, Path.unlink])
@pytest.mark.parametrize("pattern", ["*.safetensors", "state.json", "hashes.json"])
def test_a_damaged_newest_is_named_passed_over_and_set_aside(tmp_path, capsys, harm, pattern):
    checkpoints = save(tmp_path, [1, 2])
    harm(next((tmp_path / "step-00000002").glob(pattern)))
    assert newest_whole(tmp_path).name == "step-00000001"
    assert "step-00000002" in capsys.readouterr().err
    checkpoints.clear_after(1)
    assert sorted(os.listdir(tmp_path)) == ["damaged-1-step-00000002", "step-00000001"]


def test_all_damaged_is_an_error_and_not_a_new_start(tmp_path):
    save(tmp_path, [1, 2])
    for file in tmp_path.glob("*/state.json"):
        cut(file)
    with pytest.raises(UserError, match=r"Every checkpoint is damaged.*00002.*00001"):
        newest_whole(tmp_path)


def test_leftovers_of_a_killed_write_are_ignored_and_cleared(tmp_path):
    checkpoints = save(tmp_path, [1, 2])
    (tmp_path / "step-00000002").rename(tmp_path / ".step-00000002.partial")
    assert newest_whole(tmp_path).name == "step-00000001"
    checkpoints.clear_after(1)
    assert os.listdir(tmp_path) == ["step-00000001"]


@pytest.mark.parametrize(
    "failing", ["safetensors.torch.save", "os.fsync", "pathlib.Path.write_text"]
)
def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, monkeypatch, failing):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(tmp_path, [1])
    monkeypatch.setattr(failing, full)
    with pytest.raises(RunError, match="step-00000002: No space left"):
        save(tmp_path, [2], keep_last=1)
    assert os.listdir(tmp_path) == ["step-00000001"]
    assert_same(restored(tmp_path), Part().state)


def test_non_finite_tensors_are_never_saved(tmp_path):
    save(tmp_path, [1])
    with pytest.raises(RunError, match="`part/w` is not finite"):
        save(tmp_path, [2], Part({"w": torch.tensor(math.nan)}), keep_last=1)
    assert os.listdir(tmp_path) == ["step-00000001"]


def test_training_goes_on_during_a_write_without_changing_it(tmp_path, monkeypatch):
    trained_on, write = threading.Event(), disk.write_checkpoint

    def late_write(*arguments, **options):
        assert trained_on.wait(30)
        write(*arguments, **options)

    monkeypatch.setattr(disk, "write_checkpoint", late_write)
    part = Part({"w": torch.zeros(2), "seen": [1]})
    checkpoints = Checkpoints(tmp_path, World(), {"part": part}, 0)
    checkpoints.save(1, {})
    part.state["w"] += 1
    part.state["seen"].append(2)
    trained_on.set()
    checkpoints.wait()
    assert_same(restored(tmp_path), {"w": torch.zeros(2), "seen": [1]})
