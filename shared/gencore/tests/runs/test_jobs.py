"""A stop during a preview or a score leaves the log and the best model of a run without one."""

import signal

import pytest
import torch
from safetensors.torch import load_file
from toy_trainer import Setup, assert_same, read_metrics, take_step, toy_batch, toy_config

from gencore.errors import Stopped
from gencore.processes import World
from gencore.runs import Job, Run
from gencore.runs.history import SPEEDS


def train(folder, stop_at=None):
    """Scores are taken at steps 3 and 6, and lines are written at 3, 4 and 6."""
    with Run(toy_config(folder, log_every=4), World()) as run:
        setup = Setup(run, None, None)

        def score(step):
            average = setup.ema.module()
            if step == stop_at:
                signal.raise_signal(signal.SIGTERM)
            with torch.no_grad():
                run.log.scores({"val_loss": average(toy_batch(0)).mean().item() - step})

        jobs = [Job(3, score)]
        run.catch_up(jobs)
        for step in run.steps():
            take_step(setup, step)
            if step == stop_at and step % 3:
                signal.raise_signal(signal.SIGTERM)
            run.end_step(step, jobs)
        run.finish()


def lines(folder):
    return [{k: v for k, v in row.items() if k not in SPEEDS} for row in read_metrics(folder)]


@pytest.mark.parametrize("stops", [[3], [6], [3, 3, 6], [1, 5]])
def test_stops_change_neither_the_log_nor_the_best_model(tmp_path, stops):
    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    train(whole)
    for step in stops:
        with pytest.raises(Stopped, match=f"at step {step}"):
            train(stopped, stop_at=step)
        assert not (stopped / "model.safetensors").exists()
    for _ in range(2):  # a finished run repeats nothing
        train(stopped)
        assert lines(stopped) == lines(whole) and len(lines(whole)) == 3
    for name in ("best.safetensors", "model.safetensors"):
        assert_same(load_file(stopped / name), load_file(whole / name))
