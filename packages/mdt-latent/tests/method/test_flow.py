"""The parts of the preset `modern`."""

import pytest
import torch

from gencore.processes import World
from gencore.settings import RunConfig
from gencore.training import distribute
from gencore_testing import assert_plain_torch
from mdt_latent.method.conv_dit import ConvDiT, Prediction
from mdt_latent.method.flow import FlowObjective, alignment_loss, estimate_clean, guided_denoise

LABELS = torch.tensor([0, 2, 1])


def tiny(**settings):
    torch.manual_seed(0)
    model = ConvDiT(8, 2, 3, 16, 3, 2, num_classes=3, **settings)
    for parameter in model.parameters():  # many start at zero
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def test_hooks_and_torch_func_work():
    model, inputs = tiny(teacher_width=4), (torch.randn(3, 3, 8, 8), torch.rand(3), LABELS)
    assert_plain_torch(model, *inputs, output=lambda y: torch.cat([part.flatten() for part in y]))


def test_the_loss_is_that_of_the_velocity():
    """With outputs of 0, the estimate is the best one for standard normal data, whose velocity
    has the variance 1 / (t² + (1 − t)²) given z."""
    torch.manual_seed(0)

    def silent(x, *_):
        return Prediction(0 * x, 0 * x, None)

    losses = FlowObjective(0, p_mean=1, p_std=0)(silent, torch.randn(64, 4, 16, 16), None)
    t = torch.tensor(1.0).sigmoid().item()
    assert losses["flow"].item() == pytest.approx(1 / (t**2 + (1 - t) ** 2), rel=0.02)
    assert losses["loss"].item() == pytest.approx(1.5 * losses["flow"].item())


def test_times_are_logit_normal_and_some_classes_are_dropped():
    torch.manual_seed(0)
    seen = []

    def spy(x, t, labels, _):
        seen.extend([4 * t, labels])
        return Prediction(x, x, None)

    FlowObjective(7, 0.4, 1.2, 0.25)(spy, torch.zeros(4000, 1, 1, 1), torch.zeros(4000).long())
    assert [seen[0].mean(), seen[0].std()] == pytest.approx([0.4, 1.2], abs=0.01)
    assert (seen[1] == 7).float().mean() == pytest.approx(0.25, abs=0.02)


def test_both_kinds_of_guidance_add_to_the_estimate():
    model, x, sigma = tiny().eval(), torch.randn(3, 3, 8, 8), torch.rand(3) + 0.1
    clean, early, _ = estimate_clean(model, x, sigma, LABELS)
    free = estimate_clean(model, x, sigma, torch.full((3,), 3)).output
    guided = guided_denoise(model, x, sigma, LABELS, cfg_scale=3, internal_scale=1.5)
    torch.testing.assert_close(guided, clean + 2 * (clean - free) + 0.5 * (clean - early))
    torch.testing.assert_close(guided_denoise(model, x, sigma, LABELS), clean)


def test_alignment_compares_directions_after_normalising_over_tokens():
    torch.manual_seed(0)
    targets = torch.randn(2, 50, 8)
    targets = (targets - targets.mean(1, True)) / targets.std(1, keepdim=True)
    scaled = targets * torch.arange(1, 9)
    assert alignment_loss(3 * targets, scaled).item() == pytest.approx(0, abs=1e-5)
    assert alignment_loss(-targets, scaled).item() == pytest.approx(2)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_it_compiles_to_one_graph_and_runs_in_bfloat16(checkpointing):
    def loss(net):
        torch.manual_seed(1)
        return FlowObjective(3)(net, torch.randn(3, 3, 8, 8), LABELS)["loss"].item()

    torch.compiler.reset()
    model = tiny()
    expected, config = loss(model), RunConfig(activation_checkpointing=checkpointing)
    net = distribute(model, World(), config, blocks=model.blocks)
    assert loss(torch.compile(net, fullgraph=True, backend="eager")) == pytest.approx(expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert loss(net) == pytest.approx(expected, rel=0.05)
