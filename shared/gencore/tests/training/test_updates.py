import copy
import math

import pytest
import torch
from torch import nn
from toy_trainer import assert_same, toy_batch, toy_loss, toy_model

from gencore.errors import RunError
from gencore.processes import World
from gencore.training import Updater, fast_optimizer


def make(world=None, kind=torch.optim.AdamW, fused=True, **options):
    model, world = toy_model(), world or World()
    optimizer = fast_optimizer(kind, model.parameters(), world, lr=1.0, fused=fused)
    return model, Updater(model, optimizer, world, **options)


def update(model, updater, step=1, offset=0.0, **hyperparameters):
    updater.backward(toy_loss(model, toy_batch(step)) + offset)
    return updater.step(**hyperparameters)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def plain_gradient(x):
    model = toy_model()
    return flat(torch.autograd.grad(toy_loss(model, x), list(model.parameters())))


def moved(model):
    return flat(toy_model().parameters()) - flat(model.parameters())


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-6), ("fp16", 3e-3), ("bf16", 3e-2)]
)
def test_accumulation_gives_the_whole_batch_gradient(precision, tolerance):
    world, batch = World(precision=precision), toy_batch(1, 12)
    model, updater = make(world, torch.optim.SGD)
    for x in updater.accumulate(batch.chunk(3)):
        with world.autocast():
            assert (model(x).dtype == torch.float32) == (precision == "fp32")
            loss = toy_loss(model, x)
        updater.backward(loss)
    assert updater.step()
    torch.testing.assert_close(moved(model), plain_gradient(batch), atol=tolerance, rtol=0)


def test_clipping_and_the_learning_rate():
    model, updater = make(kind=torch.optim.SGD, max_grad_norm=0.1)
    update(model, updater, lr=2.0)
    gradient = plain_gradient(toy_batch(1))
    assert gradient.norm() > 0.1
    torch.testing.assert_close(updater.grad_norm, gradient.norm())
    torch.testing.assert_close(moved(model), 2 * 0.1 * gradient / gradient.norm())


def test_fp16_overflow_skips_the_whole_update_and_halves_the_scale():
    world = World(precision="fp16")
    model, updater = make(world)
    with world.autocast():
        loss = 1000 * toy_loss(model, toy_batch(1))
    assert loss.isfinite()
    updater.backward(loss)
    assert not updater.step()
    saved = updater.state_dict()
    assert not moved(model).any()
    assert (saved["state"], saved["applied"], saved["scaler"]["scale"]) == ({}, 0, 2.0**15)
    _, resumed = make(world)
    resumed.load_state_dict(saved)
    assert resumed.state_dict() == saved
    assert update(model, updater) and updater.counts() == {"skipped_updates": 1}


def test_fp16_gives_up_on_a_loss_that_is_never_finite():
    model, updater = make(World(precision="fp16"))
    assert not any(update(model, updater, offset=math.nan) for _ in range(32))
    with pytest.raises(RunError, match="at update 33"):
        update(model, updater, offset=math.nan)


@pytest.mark.parametrize("offset", [math.nan, math.inf])
def test_a_non_finite_loss_with_finite_gradients_ends_the_run(offset):
    model, updater = make()
    with pytest.raises(RunError, match=r"not finite at update 1.*--skip-nonfinite"):
        update(model, updater, offset=offset)
    assert not moved(model).any()


def test_skipped_updates_leave_no_trace_and_are_limited_in_a_row():
    (model, updater), (clean, clean_updater) = make(skip_nonfinite=2), make()
    for step in (1, 2):
        assert update(model, updater, step) and update(clean, clean_updater, step)
        assert not any(update(model, updater, offset=math.nan) for _ in range(2))
    assert_same(model.state_dict(), clean.state_dict())
    assert (updater.applied, updater.counts()) == (2, {"skipped_updates": 4})
    with pytest.raises(RunError, match="at update 7"):
        update(model, updater, offset=math.nan)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("max_grad_norm", [None, 0.1])
def test_the_deferred_verdict_of_accelerators(fused, max_grad_norm):
    model, updater = make(World(kind="cuda"), fused=fused, max_grad_norm=max_grad_norm)
    clean, clean_updater = make(fused=fused, max_grad_norm=max_grad_norm)
    assert update(model, updater) and update(clean, clean_updater)
    assert_same(model.state_dict(), clean.state_dict())
    assert updater.counts() == {}
    update(model, updater, offset=math.nan)
    update(model, updater)
    assert moved(model).isfinite().all()
    if fused:
        assert_same(model.state_dict(), clean.state_dict())
    for look in (updater.counts, updater.state_dict):
        with pytest.raises(RunError, match="at or shortly before update 3"):
            look()


@pytest.mark.parametrize("saved_after", [0, 2])
def test_resuming_invents_no_state_for_a_parameter_without_gradients(saved_after):
    def build(model):
        optimizer = fast_optimizer(torch.optim.AdamW, model.parameters(), World())
        return Updater(model, optimizer, World())

    def run(interrupted):
        model = toy_model()
        model.late = nn.Parameter(torch.ones(1))
        updater = build(model)
        for done in range(4):
            if interrupted and done == saved_after:
                saved, updater = copy.deepcopy(updater.state_dict()), build(model)
                assert len(saved["state"]) == (4 if done else 0)
                updater.load_state_dict(saved)
            update(model, updater, done, offset=model.late.sum() if done == 3 else 0)
        return model.state_dict(), updater.state_dict()["state"]

    assert_same(run(True), run(False))
