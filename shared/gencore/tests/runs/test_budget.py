"""`--time-budget`, on a clock that only steps and previews move."""

import json
import time

import pytest
from toy_trainer import Crash, Setup, ToyConfig, assert_same, toy_config, train, train_in

from gencore import UserError
from gencore.processes import World
from gencore.runs import Run
from gencore.settings import parse_training


@pytest.fixture
def clock(monkeypatch):
    """A step takes a tenth of a second for each unit of width, and a preview two seconds."""

    class Clock:
        now, crash_at = 1.0, None

        def during(self, run, step):
            self.now += 0.1 * run.config.model.width
            if step == self.crash_at and not run.config.dry_run:
                raise Crash

        def preview(self, step):
            self.now += 2
            self.previews.append(step)

    clock = Clock()
    clock.previews = []
    for name in ("time", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: clock.now)
    return clock


def budgeted(folder, clock, budget, **settings):
    return train(folder, clock.during, clock.preview, time_budget=budget, save_every=50, **settings)


def plan(folder):
    return json.loads((folder / "plan.json").read_text())["settings"]


@pytest.mark.parametrize("settings", [{}, {"sample_every": 10}])
def test_the_command_takes_its_budget(tmp_path, clock, settings):
    budgeted(tmp_path, clock, "3m", **settings)
    assert clock.now == pytest.approx(180, rel=0.03)
    assert ("sample_every" in plan(tmp_path)) == (not settings)


def test_the_plan_is_kept_for_a_resume_and_scaled_for_a_larger_budget(tmp_path, clock):
    expected = budgeted(tmp_path / "whole", clock, "1m")
    clock.crash_at = 51
    with pytest.raises(Crash):
        budgeted(tmp_path / "run", clock, "1m")
    steps = plan(tmp_path / "run")["max_steps"]
    assert_same(train(tmp_path / "run", time_budget="60 seconds", save_every=50), expected)
    train(tmp_path / "run", time_budget="1.5m", save_every=50)
    assert f"max_steps: {round(1.5 * steps)}\n" in (tmp_path / "run/config.yaml").read_text()


def test_the_budget_picks_the_largest_size_that_it_can_train(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(ToyConfig, "LADDER", [({"model.width": 3}, 100), ({"model.width": 9}, 100)])
    monkeypatch.setitem(ToyConfig.PRESETS["demo"], "model.width", 1)
    monkeypatch.setitem(ToyConfig.PRESETS["demo"], "choose_size", True)
    assert len(budgeted(tmp_path / "given", clock, "3m", model={"width": 1})["0.weight"]) == 1
    for budget, width in {"25s": 1, "1m": 3, "3m": 9}.items():
        start = clock.now
        assert len(budgeted(tmp_path / budget, clock, budget)["0.weight"]) == width
        assert clock.now - start == pytest.approx(
            ToyConfig(time_budget=budget).budget_seconds(), rel=0.1
        )


def test_a_dry_run_shows_the_plan_and_stores_none(tmp_path, clock, capsys):
    budgeted(tmp_path / "run", clock, "1h", dry_run=True)
    assert "Plan for 1h" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_budgets_are_read_as_people_type_them():
    typed = {"90s": 90, "10m": 600, "10 min": 600, "1h30m": 5400, "1.5 Hours": 5400, "2d": 172800}
    assert {text: ToyConfig(time_budget=text).budget_seconds() for text in typed} == typed
    for text in ("10", "1:30", "0m", "-5m", "1,5h", "10ms", "2 months", ""):
        with pytest.raises(UserError, match="such as 90s"):
            ToyConfig.create(time_budget=text)


def test_a_run_has_one_length(tmp_path):
    for other in (["--max-steps", "6"], ["--epochs", "1"], ["--updates", "6"]):
        with pytest.raises(UserError, match="both set the run's length"):
            parse_training(ToyConfig, ["--time-budget", "1m", *other])
    with pytest.raises(UserError, match="both set the run's length"):
        train(tmp_path, time_budget="1m", max_steps=6)
    file = tmp_path / "config.yaml"
    file.write_text(ToyConfig.create(time_budget="1m").to_yaml())
    assert parse_training(ToyConfig, ["--config", str(file)]).time_budget == "1m"
    assert (
        parse_training(ToyConfig, ["--config", str(file), "--max-steps", "9"]).time_budget is None
    )


def test_a_printed_config_plans_what_its_command_plans(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(ToyConfig, "LADDER", [({"model.width": 6}, 10)])
    command = toy_config(tmp_path / "run", time_budget="1m", choose_size=True, save_every=50)
    (tmp_path / "printed.yaml").write_text(command.to_yaml())
    config = parse_training(ToyConfig, ["--config", str(tmp_path / "printed.yaml")])
    assert len(train_in(World(), config, clock.during)["0.weight"]) == 6


@pytest.mark.parametrize("flag", [{"time_budget": "1m"}, {"dry_run": True}])
def test_a_loop_that_does_not_serve_a_flag_refuses_it(tmp_path, flag):
    config = toy_config(tmp_path / "run", **flag)
    with pytest.raises(UserError, match="calls no"), Run(config, World()) as run:
        Setup(run, None, None)
        run.steps()
    assert not (tmp_path / "run").exists()


def test_the_first_of_four_previews_is_early(tmp_path, clock):
    budgeted(tmp_path, clock, "3m")
    _timed, first, *later = clock.previews
    last = plan(tmp_path)["max_steps"]
    assert 0 < first <= last / 10 and len(later) == 3 and later[-1] == last


def test_slow_previews_leave_half_of_the_budget_to_steps(tmp_path, clock):
    budgeted(tmp_path, clock, "16s")
    assert len(clock.previews) - 1 < 4 and plan(tmp_path)["max_steps"] >= 8


def test_a_budget_has_a_limit():
    assert ToyConfig.create(time_budget="365d").budget_seconds() == 365 * 86400
    with pytest.raises(UserError, match=r"time_budget.*at most 365d"):
        ToyConfig.create(time_budget="1000d")
