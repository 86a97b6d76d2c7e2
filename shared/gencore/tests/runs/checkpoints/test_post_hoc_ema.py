"""The expected values are outputs of NVlabs/edm2 (4bf8162), in float64."""

import math

import pytest
import torch
from torch import nn
from toy_trainer import Crash, assert_same, crash_at, train

from gencore.errors import UserError
from gencore.runs import read_model
from gencore.runs.checkpoints.ema_snapshots import list_snapshots, mix, write_snapshot
from gencore.runs.checkpoints.format import read_part
from gencore.training.power_ema import WIDTHS, PostHocEMA, PowerEMA, exponent, mixing_weights

EXPONENTS = {0.01: 96.9948978237, 0.05: 16.9721986023, 0.075: 10.2891164490}
EXPONENTS |= {0.10: 6.9372039376, 0.15: 3.5578687749, 0.25: 0.7198239580}
DECAYS = {
    1: (0, 0),
    2: (3.888921105e-6, 0.00408003166),
    10: (0.1505349325, 0.4333247207),
    100: (0.8347469683, 0.9233272423),
    1000: (0.9821795063, 0.9920902726),
    100000: (0.9998202933, 0.9999206307),
}


def near(expected):
    return pytest.approx(expected, abs=1e-8, rel=0)


def test_exponents():
    assert {width: exponent(width) for width in EXPONENTS} == near(EXPONENTS)


@pytest.mark.parametrize("width", [0, -0.1, 0.2887, 0.31, math.nan])
def test_a_width_without_an_average_is_refused(width, tmp_path):
    with pytest.raises(ValueError, match="width"):
        exponent(width)
    with pytest.raises(UserError, match="ema_width"):
        mix(tmp_path, width, 1)


@pytest.mark.parametrize("update", DECAYS)
def test_decays(update):
    model = nn.Linear(1, 1, bias=False).double()
    nn.init.ones_(model.weight)
    averages = [PowerEMA(model, width) for width in WIDTHS]
    nn.init.zeros_(model.weight)
    for average in averages:
        average.updates = update - 1
        average.update()
    assert [average.module().weight.item() for average in averages] == near(DECAYS[update])


def test_mixing_weights():
    stored = [(time, width) for time in (1000, 2000, 3000, 4000) for width in WIDTHS]
    expected = [-0.0005620351, 0.0019440693, -0.0131478656, 0.0380199666]
    expected += [-0.0779583722, 0.2004086401, -0.2640619708, 1.1153575676]
    assert mixing_weights(stored, (4000, 0.15)).tolist() == near(expected)
    assert mixing_weights(stored, (4000, 0.05)).tolist() == near([0] * 6 + [1, 0])


@pytest.fixture(scope="module")
def sine():
    """Each width's average of sin(t / 500), at every 50th step."""
    model = nn.Linear(1, 1, bias=False).double()
    averages = {width: PowerEMA(model, width) for width in (*WIDTHS, 0.15)}
    values = {}
    for time in range(1, 4001):
        nn.init.constant_(model.weight, math.sin(time / 500))
        for width, average in averages.items():
            average.update()
            if time % 50 == 0:
                values[time, width] = average.module().weight.item()
    return values


def test_tracked_averages(sine):
    finals = [sine[4000, width] for width in (0.05, 0.10, 0.15)]
    assert finals == near([0.8962967837, 0.6071517408, 0.3101175012])


@pytest.mark.parametrize(
    ("every", "rebuilt"), [(1000, 0.3434495136), (250, 0.3103230805), (100, 0.3101215917)]
)
def test_rebuilt_averages(sine, every, rebuilt, tmp_path):
    stored = [(time, width) for time in range(every, 4001, every) for width in WIDTHS]
    assert mixing_weights(stored, (4000, 0.15)) @ [sine[key] for key in stored] == near(rebuilt)
    for time in range(every, 4001, every):
        tensors = {f"{width}/w": torch.tensor(sine[time, width]) for width in WIDTHS}
        write_snapshot(tmp_path, time, time, tensors | {"copied/count": torch.tensor(time)})
    # A stretch of skipped updates leaves the same snapshot under a later step.
    write_snapshot(tmp_path, 4001, time, tensors | {"copied/count": torch.tensor(time)})
    step, mixed = mix(tmp_path, 0.15, until=5000)
    assert (step, mixed["count"].item()) == (4001, 4000)
    assert mixed["w"].item() == pytest.approx(rebuilt, abs=1e-6)


def test_a_snapshot_halves_parameters_that_fit_and_copies_buffers():
    model = nn.BatchNorm1d(2)
    nn.init.constant_(model.bias, 1e5)
    averages = PostHocEMA(model)
    model(torch.randn(4, 2))
    averages.update()
    tensors = averages.snapshot()
    assert (tensors["0.05/weight"].dtype, tensors["0.1/bias"].dtype) == (torch.half, torch.float)
    assert_same(tensors["copied/running_var"], model.running_var)


SETTINGS = {"post_hoc_ema": True, "post_hoc_every": 3, "max_steps": 40, "keep_last": 2}


def test_a_run_gives_any_width_and_trains_as_it_would_without(tmp_path):
    direct = {}

    def track(run, step):
        direct.setdefault("ema", PowerEMA(run.parts["model"], 0.15)).update()

    assert_same(train(tmp_path / "a", track, **SETTINGS), train(tmp_path / "b", max_steps=40))
    assert list(list_snapshots(tmp_path / "a")) == [*range(3, 40, 3), 40]
    assert not (tmp_path / "b" / "averages").exists()
    wide, narrow = (read_model(tmp_path / "a", "toy", width) for width in (0.15, 0.05))
    assert (wide.step, wide.ema_width) == (40, 0.15)
    expected = direct["ema"].module().state_dict()
    torch.testing.assert_close(wide.tensors, expected, rtol=0, atol=1e-3)
    assert (narrow.tensors["0.weight"] - expected["0.weight"]).abs().max() > 1e-2
    kept = read_part(tmp_path / "a/checkpoints/step-00000040", "post_hoc")["0.05"]
    torch.testing.assert_close(narrow.tensors["0.weight"], kept["0.weight"].half().float())
    assert read_model(tmp_path / "a/checkpoints/step-00000038", "toy", 0.1).step == 36


def test_a_resumed_run_has_the_snapshots_of_an_unbroken_one(tmp_path):
    train(tmp_path / "a", **SETTINGS)
    with pytest.raises(Crash):
        train(tmp_path / "b", crash_at(19), **SETTINGS | {"post_hoc_every": 1, "save_every": 40})
    with pytest.raises(Crash):
        train(tmp_path / "b", crash_at(16), **SETTINGS)
    with pytest.raises(UserError, match="post_hoc_ema was True"):
        train(tmp_path / "b", max_steps=40)
    train(tmp_path / "b", **SETTINGS)
    assert list(list_snapshots(tmp_path / "a")) == list(list_snapshots(tmp_path / "b"))
    assert_same(*(read_model(tmp_path / name, "toy", 0.2).tensors for name in "ab"))


def test_what_cannot_be_mixed_is_named(tmp_path):
    train(tmp_path / "plain")
    with pytest.raises(UserError, match="--post-hoc-ema"):
        read_model(tmp_path / "plain", "toy", 0.1)
    train(tmp_path / "run", post_hoc_ema=True)
    with pytest.raises(UserError, match="needs the folder of a run"):
        read_model(tmp_path / "run" / "model.safetensors", "toy", 0.1)
    list_snapshots(tmp_path / "run")[2].write_bytes(b"cut")
    with pytest.raises(UserError, match=r"step-00000002\.safetensors is damaged"):
        read_model(tmp_path / "run", "toy", 0.1)
