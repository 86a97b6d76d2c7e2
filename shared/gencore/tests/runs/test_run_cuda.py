import math

import pytest
import torch
from toy_trainer import Crash, assert_same, crash_at, toy_batch, toy_loss, toy_model, train

from gencore.errors import RunError
from gencore.processes import World
from gencore.training import Updater, fast_optimizer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(autouse=True)
def restore_determinism():
    before = torch.are_deterministic_algorithms_enabled()
    yield
    torch.use_deterministic_algorithms(before)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_training_learns_and_resumes_exactly(tmp_path, precision):
    if precision == "bf16" and not torch.cuda.is_bf16_supported(False):
        pytest.skip("this GPU has no bfloat16")
    settings = {"device": "cuda", "precision": precision, "max_steps": 60, "save_every": 20}
    unbroken = train(tmp_path / "a", **settings)
    with pytest.raises(Crash):
        train(tmp_path / "b", crash_at(30), **settings)
    assert_same(train(tmp_path / "b", **settings), unbroken)
    model, x = toy_model(), toy_batch(0, 256)
    before = toy_loss(model, x)
    model.load_state_dict(unbroken)
    assert toy_loss(model, x) < 0.9 * before


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_nan_never_reaches_the_weights(precision):
    world = World(device=torch.device("cuda"), kind="cuda", precision=precision)
    model = toy_model().cuda()
    updater = Updater(model, fast_optimizer(torch.optim.AdamW, model.parameters(), world), world)
    updater.backward(toy_loss(model, toy_batch(1).cuda()) + math.nan)
    updater.step()
    assert_same(model.state_dict(), toy_model().cuda().state_dict())
    if precision == "fp16":
        assert updater.counts() == {"skipped_updates": 1}
    else:
        with pytest.raises(RunError, match="not finite"):
            updater.state_dict()
