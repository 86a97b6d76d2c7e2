import math
import re

import pytest
from toy_trainer import train

from gencore.errors import RunError, UserError


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_writes_nothing_and_predicts_the_disk_use(tmp_path, capsys):
    settings = {"model": {"width": 20_000}, "max_steps": 40, "save_every": 20, "post_hoc_ema": True}
    seen = []
    flags = {"tensorboard": True, "wandb_project": "toys", "dry_run": True}
    train(tmp_path / "runs" / "a", lambda run, step: seen.append(run.folder), **settings, **flags)
    assert list(tmp_path.iterdir()) == [] and not seen[0].exists() and 2 <= len(seen) < 40
    printed = capsys.readouterr().out
    assert "100,001 (model)" in printed and "for 40 steps of" in printed
    assert re.search(r"memory +[\d.]+ [MG]B", printed)
    train(tmp_path / "real", **settings)
    used = sum(map(len, contents(tmp_path / "real").values()))
    assert float(re.search(r"disk +([\d.]+) MB", printed)[1]) == pytest.approx(used / 1e6, rel=0.02)


def test_it_checks_and_counts_from_an_existing_run(tmp_path, capsys):
    train(tmp_path)
    before, steps = contents(tmp_path), []
    train(tmp_path, lambda run, step: steps.append(step), dry_run=True, max_steps=9)
    assert len(steps) == 3 and {*steps} <= {7, 8, 9} and "for 3 steps" in capsys.readouterr().out
    train(tmp_path, dry_run=True)
    assert "every step is done" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"model\.width"):
        train(tmp_path, dry_run=True, model={"width": 6})
    assert contents(tmp_path) == before


def test_it_finds_what_would_end_the_run(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Cannot write a run"):
        train(tmp_path / "file" / "run", dry_run=True)

    def spoil(run, step):
        run.parts["model"][0].bias.data.fill_(math.nan)

    with pytest.raises(RunError, match="not finite"):
        train(tmp_path / "run", spoil, dry_run=True)
