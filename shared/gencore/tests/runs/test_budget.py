"""`--time-budget`, on a clock that only steps and previews move."""

import json
import re
import signal
import time
from itertools import pairwise
from types import SimpleNamespace

import pytest
import toy_trainer
import yaml
from toy_trainer import Crash, Setup, ToyConfig, assert_same, toy_config, train, train_in

from gencore import UserError
from gencore.errors import Stopped
from gencore.processes import World
from gencore.runs import Job, Run, plan_budget
from gencore.runs.clock import Clock
from gencore.settings import parse_training


@pytest.fixture
def clock(monkeypatch):
    """A step takes a tenth of a second for each unit of width, and a preview one second."""

    class FakeClock:
        now, crash_at, preview_seconds = 1.0, None, 1
        busy = (0, 0)
        """Between these times, everything takes twice as long."""
        losses = None
        """From a step to val_loss and train_loss."""

        def pass_(self, seconds):
            self.now += seconds * (2 if self.busy[0] <= self.now < self.busy[1] else 1)

        def during(self, run, step):
            self.pass_(0.1 * run.config.model.width)
            if run.config.dry_run:
                return
            self.rates[step] = run.config.learning_rate(step) / run.config.lr
            if self.losses and step % 10 == 0:
                val, seen = self.losses(step)
                run.log.scores({"val_loss": val, "train_loss": seen, "val_count": 20})
            if step == self.crash_at:
                self.crash_at = None
                raise Crash

        def preview(self, step):
            self.pass_(self.preview_seconds)
            self.previews.append(step)

    clock = FakeClock()
    clock.previews, clock.rates = [], {}
    for name in ("time", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: clock.now)
    monkeypatch.setattr("gencore.runs.run.LiveReport.refresh", lambda *_, **__: None)  # for speed
    monkeypatch.setitem(ToyConfig.PRESETS["demo"], "log_every", 50)
    return clock


@pytest.fixture
def ladder(monkeypatch):
    monkeypatch.setattr(ToyConfig, "LADDER", [({"model.width": 3}, 100), ({"model.width": 9}, 100)])
    monkeypatch.setitem(ToyConfig.PRESETS["demo"], "model.width", 1)
    monkeypatch.setitem(ToyConfig.PRESETS["demo"], "choose_size", True)


def budgeted(folder, clock, budget, **settings):
    return train(folder, clock.during, clock.preview, time_budget=budget, **settings)


def plan(folder):
    return json.loads((folder / "plan.json").read_text())["settings"]


def used(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


def from_its_config(folder, run_dir, *flags):
    arguments = ["--config", str(folder / "config.yaml"), "--run-dir", str(run_dir), *flags]
    return parse_training(ToyConfig, arguments)


@pytest.mark.parametrize("busy", [(0, 0), (0, 60), (60, 120), (120, 999)])
def test_the_command_takes_its_budget_however_busy_the_machine(tmp_path, clock, busy):
    clock.busy = busy
    budgeted(tmp_path, clock, "3m")
    assert clock.now == pytest.approx(180, rel=0.015)
    rates = list(clock.rates.values())
    assert rates[-1] == pytest.approx(0.05) and len(rates) == used(tmp_path)["max_steps"]
    assert all(0 <= earlier - later < 0.05 for earlier, later in pairwise(rates))
    assert len(used(tmp_path)["revisions"]) < 20


def test_intervals_that_are_given_are_kept_and_paid_for(tmp_path, clock):
    budgeted(tmp_path, clock, "3m", sample_every=10, save_every=70)
    assert clock.now == pytest.approx(180, rel=0.015)
    assert clock.previews[1:4] == [10, 20, 30] and used(tmp_path)["save_every"] == 70


@pytest.mark.parametrize("crash_at", [5, 150])
def test_a_kill_costs_steps_not_time_and_the_config_repeats_the_run(tmp_path, clock, crash_at):
    clock.busy, clock.crash_at = (30, 90), crash_at
    with pytest.raises(Crash):
        budgeted(tmp_path / "run", clock, "3m")
    clock.now += 1000  # between two jobs
    clock.previews, clock.busy = [], (clock.now + 10, clock.now + 70)
    weights = budgeted(tmp_path / "run", clock, "180 seconds")
    assert clock.now == pytest.approx(1180, rel=0.002) and len(clock.previews) <= 4
    assert len(used(tmp_path / "run")["revisions"]) > 2

    again, clock.crash_at = from_its_config(tmp_path / "run", tmp_path / "again"), 100
    with pytest.raises(Crash):
        train_in(World(), again, clock.during)
    assert_same(train_in(World(), again), weights)


def test_its_own_config_resumes_a_run_by_the_clock(tmp_path, clock):
    clock.crash_at = 100
    with pytest.raises(Crash):
        budgeted(tmp_path, clock, "3m")
    clock.busy = (0, 999)
    train_in(World(), from_its_config(tmp_path, tmp_path), clock.during, clock.preview)
    assert clock.now == pytest.approx(180, rel=0.015)


def test_a_larger_budget_adds_its_time_and_the_same_adds_nothing(tmp_path, clock, capsys):
    run = tmp_path / "run"
    first = budgeted(run, clock, "1m")
    assert_same(budgeted(run, clock, "1m"), first)
    assert "Raise --time-budget" in capsys.readouterr().err
    clock.busy = (0, 999)
    longer = budgeted(run, clock, "2m")
    assert clock.now == pytest.approx(120, rel=0.02)
    assert_same(train_in(World(), from_its_config(run, tmp_path / "again")), longer)

    steps = used(run)["max_steps"] + 20
    longest = train_in(World(), from_its_config(run, run, "--max-steps", str(steps)), clock.during)
    assert clock.rates[steps] == pytest.approx(0.05)
    assert_same(train_in(World(), from_its_config(run, tmp_path / "third")), longest)


def test_the_budget_picks_the_largest_size_that_it_can_train(tmp_path, clock, ladder, capsys):
    assert len(budgeted(tmp_path / "given", clock, "20s", model={"width": 1})["0.weight"]) == 1
    for seconds, width in {25: 1, 60: 3, 180: 9}.items():
        start, clock.previews = clock.now, []
        weights = budgeted(tmp_path / str(seconds), clock, f"{seconds}s", sample_every=999)
        assert len(weights["0.weight"]) == width and len(clock.previews) == 2  # one is timed
        assert clock.now - start == pytest.approx(seconds, rel=0.05)
        assert ("the time is too short" in capsys.readouterr().err) == (width < 9)


@pytest.mark.parametrize("times", [1, 4])
def test_a_cpu_does_not_time_a_size_whose_batch_alone_is_too_slow(
    tmp_path, clock, ladder, monkeypatch, times
):
    batch = times * ToyConfig.create().global_batch_size
    monkeypatch.setattr(
        ToyConfig, "LADDER", [({"model.width": 9, "global_batch_size": batch}, 100)]
    )
    widths = set()

    def during(run, step):
        clock.during(run, step)
        widths.add(run.config.model.width)

    train(tmp_path, during, time_budget="30s")
    assert widths == ({1, 9} if times == 1 else {1})


def test_few_samples_keep_the_model_small(tmp_path, clock, ladder, monkeypatch, capsys):
    monkeypatch.setattr(
        ToyConfig, "LADDER", [({"model.width": 3}, 100), ({"model.width": 4}, 5000)]
    )
    monkeypatch.setattr(Run, "sample_count", lambda *_: 50)
    budgeted(tmp_path, clock, "1d", dry_run=True)
    said = capsys.readouterr().err
    assert "model.width 3" in said and "needs 80 training samples" in said


def test_the_last_trial_has_the_runs_side_of_many_epochs(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(Run, "sample_count", lambda *_: 50)
    lengths = []

    def during(run, step):
        clock.during(run, step)
        lengths.append(run.config.max_steps if run.config.time_budget is None else 0)

    train(tmp_path, during, time_budget="1h", dry_run=True)
    assert [length for length in lengths if length][-1] == pytest.approx(7200, rel=0.02)


def test_a_run_ends_early_once_it_memorises(tmp_path, clock, capsys):
    clock.losses = lambda step: (1 + abs(step - 100) / 1500, 1 - step / 1000)
    clock.crash_at = 155
    with pytest.raises(Crash):
        budgeted(tmp_path / "run", clock, "1h", save_every=25)
    weights = budgeted(tmp_path / "run", clock, "1h", save_every=25)
    assert max(clock.rates) == 159 and clock.rates[159] == pytest.approx(0.05)
    assert "ended before its budget did. val_loss has risen" in capsys.readouterr().err
    assert_same(budgeted(tmp_path / "run", clock, "2h", save_every=25), weights)
    assert "Raise" not in capsys.readouterr().err
    assert_same(train_in(World(), from_its_config(tmp_path / "run", tmp_path / "again")), weights)


@pytest.mark.parametrize(
    "losses",
    [
        lambda step: (1 + step / 1000, 1 + step / 1000),  # as when a discriminator joins
        lambda step: (1 + 0.1 * (step % 30 > 0), 1 - step / 1000),
        lambda step: (1 if step == 20 else 1.2 - step / 1000, 1 - step / 1000),  # a lucky one
        lambda step: (1 + step / 1e5, 1 - step / 1000),
    ],
)
def test_other_rises_of_the_loss_do_not_end_a_run(tmp_path, clock, losses):
    clock.losses = losses
    budgeted(tmp_path, clock, "1m")
    assert clock.now == pytest.approx(60, rel=0.03)


def test_a_budget_that_is_too_short_is_refused_with_one_that_will_do(tmp_path, clock):
    clock.preview_seconds = 20
    with pytest.raises(UserError, match="30s is too short") as refusal:
        budgeted(tmp_path / "run", clock, "30s")
    assert not (tmp_path / "run").exists()
    least, start = re.search(r"Give --time-budget (\d+)s", str(refusal.value))[1], clock.now
    budgeted(tmp_path / "run", clock, f"{least}s")
    assert clock.now - start == pytest.approx(int(least), rel=0.05) and len(clock.rates) >= 10


def test_a_stated_cost_is_planned_for_without_a_call(tmp_path, clock):
    def set_up(run):
        setup = Setup(run, clock.during, None)
        setup.jobs = [Job(run.config.sample_every, None, seconds=50, steps=20)]
        return setup

    with Run(toy_config(tmp_path, time_budget="3m"), World()) as run:
        plan_budget(run, set_up, toy_trainer.take_step)
    assert run.config.max_steps == pytest.approx((180 - 60) / 0.5, rel=0.03)


def test_what_was_chosen_and_spent_before_a_kill_holds_for_the_same_settings(tmp_path, clock):
    def job(width, **settings):
        config = toy_config(tmp_path, time_budget="3m", **settings)
        with pytest.raises(Crash), Run(config, World()) as run:
            run.choose(lambda: {"model": {"width": width}, "seed": 7})
            found = SimpleNamespace(config=run.config, left=run.seconds_left())
            clock.now += 50
            raise Crash
        return found.config.model.width, found.config.seed, found.left

    assert [job(2), job(3), job(4, seed=1)] == [(2, 7, 180), (2, 7, 130), (4, 1, 180)]


def test_a_signal_while_a_preview_is_timed_stops_the_run(tmp_path, clock):
    with pytest.raises(Stopped):
        train(
            tmp_path, clock.during, lambda _: signal.raise_signal(signal.SIGTERM), time_budget="1m"
        )
    assert not clock.rates and not plan(tmp_path)


def test_a_plan_is_not_kept_for_another_size(tmp_path, clock):
    clock.crash_at = 1
    with pytest.raises(Crash):
        budgeted(tmp_path, clock, "1m", model={"width": 1})
    budgeted(tmp_path, clock, "1m", model={"width": 10})
    assert plan(tmp_path)["max_steps"] < 60


def test_the_clock_is_stored_as_it_goes_and_leaves_out_downloads(tmp_path, clock):
    first, second = (Clock(ToyConfig(time_budget="3m", started=clock.now), World()) for _ in "12")
    with (tmp_path / "weights.incomplete").open("wb"):
        clock.now += 500
        first.tick(tmp_path)
    clock.now += 30
    first.tick(tmp_path)
    second.go_on_from(tmp_path, estimate=0)
    assert (first.seconds_left(), second.earlier) == (150, 30)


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


@pytest.mark.parametrize(("seconds", "count"), [(1, 4), (2, 2), (20, 1)])
def test_previews_take_a_small_share_and_one_is_early(tmp_path, clock, seconds, count):
    clock.preview_seconds = seconds
    budgeted(tmp_path, clock, "3m")
    _timed, *previews = clock.previews
    last = used(tmp_path)["max_steps"]
    assert len(previews) == count and previews[-1] == last
    assert count == 1 or previews[0] <= last / 10


def test_a_budget_has_a_limit():
    assert ToyConfig.create(time_budget="365d").budget_seconds() == 365 * 86400
    with pytest.raises(UserError, match=r"time_budget.*at most 365d"):
        ToyConfig.create(time_budget="1000d")
