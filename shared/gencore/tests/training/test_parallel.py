"""Two real gloo ranks, started once. Each test looks at one thing that they found."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from toy_trainer import (
    assert_same,
    read_metrics,
    toy_batch,
    toy_config,
    toy_loss,
    toy_model,
    train,
    train_in,
)

from gencore.errors import RunError
from gencore.processes import on_every_rank, open_world
from gencore.runs import read_model
from gencore.training import Updater, distribute, fast_optimizer

SHARDINGS = ["ddp", "fsdp"]


def make(world, config, **options):
    model = toy_model()
    net = distribute(model, world, config, blocks=[model[0]])
    optimizer = fast_optimizer(torch.optim.SGD, model.parameters(), world, lr=1.0)
    return model, net, Updater(net, optimizer, world, **options)


def accumulate_under_ddp(world, config):
    model, net, updater = make(world, config)
    exchanges, counts = [], []

    def hook(state, bucket):
        exchanges.append(bucket.index())
        return allreduce_hook(state, bucket)

    net.register_comm_hook(None, hook)
    for x in updater.accumulate(toy_batch(1, 12).chunk(2)[world.rank].chunk(3)):
        updater.backward(toy_loss(net, x))
        counts.append(len(exchanges))
    return counts, [parameter.grad.clone() for parameter in model.parameters()]


def spoil_one_rank(world, config, **options):
    _, net, updater = make(world, config, **options)
    updater.backward(toy_loss(net, toy_batch(1)) + (math.inf if world.rank else 0))
    try:
        return world.gather([updater.step(), updater.state_dict()["scaler"].get("scale")])
    except RunError:
        return world.gather("ended")


def overflow_one_shard(world, config):
    model, net, updater = make(replace(world, precision="fp16"), config)
    updater.backward(toy_loss(net, toy_batch(1)))
    if world.rank:
        model[0].weight.grad.to_local().fill_(math.inf)
    return world.gather([updater.step(), updater.state_dict()["scaler"]["scale"]])


@on_every_rank
def explore(config):
    root = Path(config.run_dir)
    with open_world(config) as world:

        def run(name, during=None, **changes):
            return train_in(world, replace(config, run_dir=str(root / name), **changes), during)

        found = {"accumulated": accumulate_under_ddp(world, config)}
        found["overflow"] = overflow_one_shard(world, replace(config, sharding="fsdp"))
        for kind in SHARDINGS:
            sharded = replace(config, sharding=kind)
            found[kind, "ended"] = spoil_one_rank(world, sharded)
            found[kind, "skipped"] = spoil_one_rank(world, sharded, skip_nonfinite=1)
            found[kind] = run(kind, sharding=kind)
            run(f"half-{kind}", sharding=kind, max_steps=3)
            options = {"post_hoc_ema": True, "activation_checkpointing": True, "sharding": kind}
            world.peak_flops = 1e3
            run(f"options-{kind}", max_steps=3, **options)
            found[kind, "options"] = run(f"options-{kind}", **options)
            world.peak_flops = None
            run(f"dry-{kind}", dry_run=True, **options)
            for then in SHARDINGS:
                if world.is_main:
                    shutil.copytree(root / f"half-{kind}", root / f"{kind}-{then}")
                found[kind, then] = run(f"{kind}-{then}", sharding=then)
        return found


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def found(root):
    return explore(toy_config(root, nproc=2, collective_timeout=60))


@pytest.fixture(scope="module")
def alone(root):
    return train(root / "alone")


def test_ranks_exchange_once_and_get_the_whole_batch_gradient(found):
    exchanges, gradients = found["accumulated"]
    assert exchanges == [0, 0, 1]
    model = toy_model()
    toy_loss(model, toy_batch(1, 12)).backward()
    torch.testing.assert_close(gradients, [parameter.grad for parameter in model.parameters()])


@pytest.mark.parametrize("kind", SHARDINGS)
def test_all_ranks_act_on_one_rank_s_infinite_loss(found, kind):
    assert found[kind, "ended"] == ["ended"] * 2
    assert found[kind, "skipped"] == [[False, None]] * 2


def test_all_ranks_halve_the_scale_when_one_shard_overflows(found):
    assert found["overflow"] == [[False, 2.0**15]] * 2


@pytest.mark.parametrize("kind", SHARDINGS)
def test_two_ranks_train_and_log_like_one(found, alone, root, kind):
    torch.testing.assert_close(found[kind], alone)
    ours, theirs = ([row["loss"] for row in read_metrics(root / n)] for n in (kind, "alone"))
    assert len(ours) == 6 and ours == pytest.approx(theirs, rel=1e-5)


@pytest.mark.parametrize("kind", SHARDINGS)
def test_a_checkpoint_resumes_under_any_sharding_and_on_one_process(found, alone, root, kind):
    assert_same(found[kind, kind], found[kind])
    for then in SHARDINGS:
        torch.testing.assert_close(found[kind, then], alone)
    torch.testing.assert_close(train(root / f"half-{kind}"), alone)


@pytest.mark.parametrize("kind", SHARDINGS)
def test_later_averages_recomputing_and_dry_runs_work_over_ranks(found, root, kind):
    assert_same(found[kind, "options"], found[kind])
    train(root / "averaged", post_hoc_ema=True)
    ours, theirs = (read_model(root / n, "toy", 0.2) for n in (f"options-{kind}", "averaged"))
    torch.testing.assert_close(ours.tensors, theirs.tensors, rtol=0, atol=2e-3)
    assert all(row["mfu"] > 0 for row in read_metrics(root / f"options-{kind}"))
    assert not (root / f"dry-{kind}").exists()
