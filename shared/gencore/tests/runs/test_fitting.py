"""What a time budget finds out about the machine: the batch that fits, and the fast paths."""

import math
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from toy_trainer import Crash, ToyConfig, assert_same, toy_config, train, train_in

from gencore import UserError
from gencore.processes import World, on_every_rank, open_world
from gencore.runs.resuming import for_ranks
from gencore.training.optimizers import Muon

LADDER = [({"model.width": width, "global_batch_size": 32}, 2) for width in (10, 50)]


@pytest.fixture
def clock(monkeypatch):
    now = [1.0]
    for name in ("time", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: now[0])
    return now


def used(folder):
    return yaml.safe_load((Path(folder) / "config.yaml").read_text())


def muon_steps(world):
    torch.manual_seed(0)
    matrices = [torch.zeros(4, 6, requires_grad=True) for _ in range(5)]
    for matrix in matrices:
        matrix.grad = torch.randn(4, 6)
    Muon(matrices, matrices, world=world).step()
    return torch.stack(matrices).detach()


@on_every_rank
def on_small_devices(config):
    """The last rank holds 45 units, of which a sample takes one for each unit of width."""
    now = [1.0]

    def during(run, _step):
        now[0] += 1 + world.rank / 10  # the ranks' clocks differ
        batch = run.config.device_batch_size or run.config.global_batch_size // run.world.size
        if world.rank == world.size - 1 and batch * run.config.model.width > 45:
            assert run.world.size == 1, "the others would wait for ever"
            raise torch.OutOfMemoryError("CUDA out of memory")

    with open_world(config) as world, pytest.MonkeyPatch.context() as patch:
        patch.setattr(ToyConfig, "LADDER", LADDER)
        for name in ("time", "perf_counter"):
            patch.setattr(time, name, lambda: now[0])
        train_in(world, config, during)
        return now[0], muon_steps(world)


@pytest.mark.parametrize(("ranks", "batches"), [(1, (32, 4)), (2, (32, 4)), (3, (30, 2))])
def test_the_plan_finds_a_device_batch_on_any_number_of_ranks(tmp_path, capfd, ranks, batches):
    config = toy_config(tmp_path, time_budget="60s", choose_size=True, nproc=ranks, save_every=99)
    seconds, matrices = on_small_devices(replace(config, collective_timeout=60))
    settings = used(tmp_path)
    assert (settings["global_batch_size"], settings["device_batch_size"]) == batches
    assert settings["model"]["width"] == 10 and seconds == pytest.approx(60, abs=2)
    assert "A larger model does not fit in memory" in capfd.readouterr().err
    torch.testing.assert_close(matrices, muon_steps(World()))  # the ranks shared the matrices


def test_only_a_batch_that_was_left_to_us_is_changed_to_suit_the_ranks(monkeypatch):
    monkeypatch.setitem(ToyConfig.PRESETS["demo"], "global_batch_size", 16)
    free = ToyConfig.create(choose_size=True)
    batches = {ranks: for_ranks(free, ranks).global_batch_size for ranks in (3, 6, 7, 8, 64)}
    assert batches == {3: 15, 6: 18, 7: 14, 8: 16, 64: 64}
    for fixed in (ToyConfig.create(), ToyConfig.create(choose_size=True, global_batch_size=16)):
        assert for_ranks(fixed, 3).global_batch_size == 16


@pytest.fixture
def with_bf16(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setitem(ToyConfig.PRESETS["demo"], "precision", "auto")


@pytest.mark.parametrize(("seconds", "faster"), [(0.5, "bf16"), (2, "fp32")])
def test_a_budget_takes_the_precision_that_it_measured_faster(
    tmp_path, clock, with_bf16, seconds, faster
):
    seen = []

    def during(run, step):
        clock[0] += seconds if run.world.precision == "bf16" else 1
        if not run.config.dry_run:
            seen.append(run.world.precision)
            if len(seen) == 3:
                raise Crash

    with pytest.raises(Crash):
        train(tmp_path, during, time_budget="30s", save_every=2)
    train(tmp_path, during, time_budget="30s", save_every=99)
    assert set(seen) == {faster} == {used(tmp_path)["precision"]}


@pytest.mark.parametrize("given", [{}, {"precision": "auto"}])
def test_another_run_derives_its_precision_from_its_size(tmp_path, with_bf16, monkeypatch, given):
    monkeypatch.setattr("gencore.runs.run._PARAMETERS_FOR_BF16", 40)
    for name, width in {"small": 5, "large": 9, "whole": 9}.items():
        steps = 4 if name == "whole" else 2
        weights = train(tmp_path / name, model={"width": width}, max_steps=steps, **given)
    assert [used(tmp_path / name)["precision"] for name in ("small", "large")] == ["auto", "bf16"]
    assert_same(train(tmp_path / "large", model={"width": 9}, max_steps=4, **given), weights)


@pytest.mark.parametrize(
    ("budget", "seconds", "compiles"),
    [("5h", 400, True), ("5h", 600, False), ("5h", math.nan, False), ("3h", 400, False)],
)
def test_a_long_budget_compiles_if_that_works_and_is_faster(
    tmp_path, clock, monkeypatch, budget, seconds, compiles
):
    def during(run, _step):
        if run.config.compile and math.isnan(seconds):
            raise RuntimeError("No working C++ compiler found")
        clock[0] += seconds if run.config.compile else 500

    monkeypatch.setattr(torch, "compile", lambda net, **_: net)
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)
    train(tmp_path, during, time_budget=budget, choose_size=True, save_every=99)
    assert used(tmp_path)["compile"] is compiles


def test_a_size_that_cannot_be_set_up_is_passed_over(tmp_path, clock, monkeypatch, capsys):
    def during(run, _step):
        clock[0] += 1
        if run.config.model.width == 50:
            raise UserError("Cannot load the LPIPS backbone.")

    monkeypatch.setattr(ToyConfig, "LADDER", LADDER)
    train(tmp_path, during, time_budget="1m", choose_size=True, dry_run=True)
    said = capsys.readouterr().err
    assert "model.width 10" in said and "cannot be set up: Cannot load the LPIPS backbone." in said


@pytest.mark.parametrize(("cores", "ranks", "workers"), [(12, 1, 11), (64, 8, 7), (96, 2, 16)])
def test_workers_follow_a_ranks_share_of_the_cores(monkeypatch, cores, ranks, workers):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(cores)), raising=False)
    monkeypatch.setattr("os.cpu_count", lambda: cores)
    monkeypatch.setattr(World, "gather", lambda _, value: [value] * ranks)
    with open_world(ToyConfig(device="cpu")) as world:
        on_gpu = replace(world, kind="cuda")
    assert (on_gpu.workers(None), on_gpu.workers(3), world.workers(None)) == (workers, 3, 0)
