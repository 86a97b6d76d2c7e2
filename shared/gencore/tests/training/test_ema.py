import copy

import pytest
import torch
from torch import nn
from toy_trainer import assert_same

from gencore.training import EMA


def model_at(value):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[0].bias.requires_grad_(False)
    model[2].weight = model[0].weight
    return fill(model, value)


def fill(model, value):
    for tensor in model.state_dict().values():
        tensor.fill_(value)
    return model


@pytest.mark.parametrize("start", [0, 1, 2, 4])
@pytest.mark.parametrize("warmup", [False, True])
@pytest.mark.parametrize("sampling", [False, True])
def test_the_average_follows_the_formula(start, warmup, sampling):
    model, expected, averaged = model_at(3), 3, 0
    ema = EMA(model, 0.3, start=start, warmup=warmup)
    for update in range(1, 8):
        weight = update**2
        fill(model, weight)
        ema.update()
        if update < start:
            expected = weight
        else:
            averaged += 1
            decay = min(0.3, (1 + averaged) / (10 + averaged)) if warmup else 0.3
            expected = decay * expected + (1 - decay) * weight
        if sampling:
            ema.module()(torch.ones(4, 2))
            assert ema.module()[2].bias[0].item() == pytest.approx(expected)
    for state in (ema.state_dict(), ema.module().state_dict()):
        for name in ("0.weight", "2.weight", "2.bias"):
            assert state[name].flatten()[0].item() == pytest.approx(expected), name
        for name in ("0.bias", "1.running_mean", "1.num_batches_tracked"):
            assert (state[name] == 49).all(), name


def test_sampling_leaves_the_model_in_training_alone():
    model = model_at(1)
    ema = EMA(model, 0.5)
    fill(model, 3)
    ema.update()
    assert not ema.module().training
    assert model.training and model[0].weight.requires_grad
    assert_same(model.state_dict(), model_at(3).state_dict())


@pytest.mark.parametrize("saved_after", [0, 1, 2, 3, 5])
def test_saved_state_goes_on_exactly(saved_after):
    def run(interrupted):
        model = model_at(1)
        ema = EMA(model, 0.9, start=3, warmup=True)
        for done in range(7):
            if interrupted and done == saved_after:
                saved = copy.deepcopy(ema.state_dict())
                ema = EMA(fill(model, -9), 0.9, start=3, warmup=True)
                ema.load_state_dict(saved)
            fill(model, done**2)
            ema.update()
        return ema.state_dict()

    assert_same(run(True), run(False))


def test_a_decay_of_zero_takes_no_memory():
    model = model_at(1)
    ema = EMA(model, 0)
    fill(model, 3)
    ema.update()
    ema.load_state_dict(ema.state_dict())
    assert ema.updates == 1
    for state in (ema.state_dict(), ema.module().state_dict()):
        assert state["0.weight"].data_ptr() == model[0].weight.data_ptr()


def test_a_rank_that_does_not_need_the_average_keeps_no_weights():
    ema = EMA(model_at(1), 0.5)
    assert all(weight.is_meta for weight in ema.module(needed=False).parameters())
