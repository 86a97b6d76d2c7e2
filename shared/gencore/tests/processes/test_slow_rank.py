"""Work between steps, on one rank, may take longer than the collective timeout."""

import signal
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import ClassVar

import torch
import torch.distributed as dist

from gencore.processes import on_every_rank, open_world
from gencore.runs import Run
from gencore.settings import RunConfig


@dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    PACKAGE: ClassVar = "slow"
    PRESETS: ClassVar = {"demo": {}}


@on_every_rank
def train(config):
    with open_world(config) as world, Run(config, world) as run:
        # Shortened after the start, which on a busy machine may itself take longer.
        steps = dist.new_group(timeout=timedelta(seconds=120))
        steps.set_timeout(timedelta(seconds=2))
        run.resume({"model": torch.nn.Linear(1, 1)}, description={}, export={"model": ""})
        total = torch.ones(1)
        for step in (1, 2):
            dist.all_reduce(total, group=steps)
            if world.is_main and step == 1:
                time.sleep(3)
            run.end_step(step)
        return total.item(), abandon(run, world)


def abandon(run, world):
    """Only the second rank gets a signal, between two collectives of an evaluation."""
    sums = []
    with run.stop.cutting_short():
        for number in range(5):
            if number == 2 and not world.is_main:
                signal.raise_signal(signal.SIGTERM)
            sums.append(world.sum(run.parts["model"](torch.ones(1))))
    return world.gather(len(sums))


def test_a_long_evaluation_neither_times_out_the_next_step_nor_delays_a_stop(tmp_path):
    assert train(Config(run_dir=str(tmp_path), nproc=2, max_steps=2, device="cpu")) == (4, [2, 2])
