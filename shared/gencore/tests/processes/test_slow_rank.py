"""Work between steps, on one rank, may take longer than the collective timeout."""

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
        return total.item()


def test_a_long_evaluation_does_not_time_out_the_next_step(tmp_path):
    assert train(Config(run_dir=str(tmp_path), nproc=2, max_steps=2, device="cpu")) == 4
