"""What each package's test_equivalence.py asks of its network.

`new_model()` gives the same weights each time, `blocks_of(model)` its blocks, and
`loss_of(net)` a loss on seeded inputs.
"""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from gencore.processes import World
from gencore.settings import RunConfig
from gencore.training import distribute
from gencore.training.flops import counting_flops
from gencore_testing import saved_activations


def outcome(loss, model):
    """The loss, and each gradient by its parameter's name."""
    model.zero_grad()
    loss.backward()
    return {"loss": loss} | {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def spread(model, blocks_of, world=None, **settings):
    return distribute(model, world or World(), RunConfig(**settings), blocks=blocks_of(model))


def assert_compiles_to_one_graph(new_model, blocks_of, loss_of, *, checkpointing):
    torch.compiler.reset()
    model, eager = new_model(), new_model()
    net = spread(model, blocks_of, activation_checkpointing=checkpointing)
    compiled = torch.compile(net, fullgraph=True, backend="eager")
    torch.testing.assert_close(outcome(loss_of(compiled), model), outcome(loss_of(eager), eager))


def assert_checkpointing_saves_half(new_model, blocks_of, loss_of, is_counted=lambda tensor: True):
    """And that it gives the same loss and gradients, bit for bit."""

    def step(checkpointing):
        model = new_model()
        net = spread(model, blocks_of, activation_checkpointing=checkpointing)
        with saved_activations() as saved:
            loss = loss_of(net)
        return outcome(loss, model), sum(x.numel() for x in saved if is_counted(x))

    (found, little), (expected, much) = step(True), step(False)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert little < much / 2


def metered_flops(model, blocks_of, loss_of):
    """The arithmetic that a run would log for one pass and its backward pass."""
    world = World(peak_flops=1e12)
    loss_of(net := spread(model, blocks_of, world))
    return net.flop_meter.take()


def assert_meters_a_real_pass(new_model, blocks_of, loss_of):
    model = new_model()
    # A fused kernel computes the attention again in the backward pass, which does not count.
    with sdpa_kernel(SDPBackend.MATH), counting_flops() as real:
        loss_of(model).backward()
    found, expected = metered_flops(new_model(), blocks_of, loss_of), real.get_total_flops()
    assert found == pytest.approx(expected, rel=0.02), f"{found:,}, not {expected:,}"
    assert found > 0
