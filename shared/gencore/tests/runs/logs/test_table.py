import csv
import json
import shutil
import sys

import pytest
import yaml
from toy_trainer import train

from gencore.commands import record_evaluation
from gencore.processes import World
from gencore.runs import read_model
from gencore.runs.history import History
from gencore.runs.logs.table import score_table
from gencore.runs.logs.verdict import next_step, verdict
from gencore.runs.plan import Plan
from gencore.tools.cli import main


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("finished"))
    return folder


def test_seeds_are_averaged_and_unlike_scores_are_kept_apart(finished, tmp_path, monkeypatch):
    def evaluated(name, seed, lr, *results):
        run = shutil.copytree(finished, tmp_path / name)
        settings = (run / "config.yaml").read_text().replace("seed: 0", f"seed: {seed}")
        (run / "config.yaml").write_text(settings.replace("lr: 0.01", f"lr: {lr}"))
        for steps, value in results:
            scores = {"fd": value, "sample_count": 9}
            record_evaluation(str(run), read_model(run, "toy"), scores, {"steps": steps}, World())
        return str(run)

    runs = [
        evaluated("a", 0, 0.1, (5, 99.0), (5, 1.0), (50, 7.0)),
        evaluated("b", 1, 0.1, (5, 3.0)),
        evaluated("=1+1|<b>", 0, 0.2, (5, 4.0)),
    ]
    for name in ("table.csv", "table.md", "page.html") * 2:
        monkeypatch.setattr(
            sys, "argv", ["gencore", "report", *runs, "--out", f"{tmp_path}/{name}"]
        )
        main()
    few, many = "fd (steps 5)", "fd (steps 50)"
    columns = [f"{many} mean", f"{many} std", f"{many} seeds", f"{few} mean", f"{few} std"]
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert set(rows[0]) == {"runs", "lr", "seeds", *columns}
    assert [[row[name] for name in ("runs", "lr", "seeds", *columns)] for row in rows] == [
        ["a b", "0.1", "2", "7", "", "1", "2", "1.4142"],
        ["'=1+1|<b>", "0.2", "1", "", "", "0", "4", ""],
    ]
    assert r"| =1+1\|\<b\> | 0.2 | 1 |" in (tmp_path / "table.md").read_text()
    assert "<td>=1+1|&lt;b&gt;</td><td>0.2</td>" in (tmp_path / "page.html").read_text()


def test_seeds_of_one_budget_share_a_row_whatever_their_lengths(finished, tmp_path):
    def budgeted(name, seed, steps, typed):
        run = shutil.copytree(finished, tmp_path / name)
        planned = {"max_steps": steps, "ema_decay": 1 - 1 / steps}
        own = {"seed": seed, "time_budget": "1m", "revisions": [[0, 0.0, steps]]}
        settings = yaml.safe_load((run / "config.yaml").read_text()) | planned | own | typed
        (run / "config.yaml").write_text(yaml.safe_dump(settings))
        Plan(60, settings={key: planned[key] for key in planned.keys() - typed}).write(run)
        return History.read(run)

    runs = budgeted("a", 0, 50, {}), budgeted("b", 1, 60, {})
    assert score_table([*runs, budgeted("c", 0, 70, {"ema_decay": 0.5})]) == [
        ["runs", "ema_decay", "seeds"],
        ["a b", "planned", 2],
        ["c", 0.5, 1],
    ]


@pytest.mark.parametrize(
    ("held_out", "trained", "count", "said"),
    [
        ([4, 3, 2, 1], [4, 3, 2, 1], 100, "still improving at step 4"),
        ([4, 2, 3, 4], [4, 2, 1, 0], 100, "overfitted since step 2"),
        ([4, 2, 3, 4], [4, 2, 3, 4], 100, "become worse since step 2"),
        ([4, 2, 2, 2], [4, 2, 2, 2], 100, "stopped improving"),
        ([4, 2, 3, 4], [4, 2, 1, 0], 5, "cannot tell"),
    ],
)
def test_the_verdict_follows_the_curves(finished, tmp_path, held_out, trained, count, said):
    shutil.copy(finished / "config.yaml", tmp_path)
    rows = (
        {"step": step, "val_loss": ours, "train_loss": theirs, "val_count": count}
        for step, (ours, theirs) in enumerate(zip(held_out, trained, strict=True), start=1)
    )
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert said in verdict(History.read(tmp_path))
    (tmp_path / "best.safetensors").touch()
    run = History.read(tmp_path)
    run.settings.update(max_steps=4, run_dir=tmp_path.name)
    config = f"toy-train --config {tmp_path.name}/config.yaml --run-dir {tmp_path.name}"
    expected = f"toy-export {tmp_path.name} --out model/"
    if "since" in said:
        expected = f"toy-export {tmp_path.name}/best.safetensors --out best/"
    assert next_step(run, False)[1] == (f"{config} --max-steps 8" if "still" in said else expected)
    run.settings.update(max_steps=5)
    assert next_step(run, False)[1] == config
