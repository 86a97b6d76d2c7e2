"""The fast paths compute what the benchmarks' baseline does, and work at full size."""

import prior_baseline as baseline
import pytest
import torch

import prior
from gencore.processes import World
from gencore.settings import RunConfig
from gencore.training import distribute
from gencore_testing import assert_plain_torch, relative_error, saved_activations

SIZES = {"image_dim": 12, "hidden_dim": 16, "time_dim": 8, "num_blocks": 3}


def new_model():
    torch.manual_seed(0)
    return prior.PriorModel(**SIZES)


def as_baseline(model):
    plain = baseline.Prior(**SIZES)
    plain.load_state_dict(model.state_dict())
    return plain


def inputs(width=12, count=6):
    """image, text, t and noise."""
    torch.manual_seed(1)
    image, text, noise = torch.randn(3, count, width)
    return image, text, torch.rand(count), noise


def assert_same_gradients(model, expected):
    for name, parameter in model.named_parameters():
        assert relative_error(parameter.grad, expected.get_parameter(name).grad) < 1e-4, name


def test_the_loss_and_gradients_are_the_baselines():
    plain = as_baseline(model := new_model())
    loss, expected = prior.prior_loss(model, *inputs()).loss, baseline.noise_loss(plain, *inputs())
    (loss + expected).backward()
    assert relative_error(loss, expected) < 1e-5
    assert_same_gradients(model, plain)


def test_the_samples_are_the_baselines():
    plain = as_baseline(model := new_model())
    _, text, _, noise = inputs()
    torch.manual_seed(2)
    ours = prior.sample_embeddings(model, text, noise, steps=10, guidance=3.0)
    torch.manual_seed(2)
    assert relative_error(ours, baseline.sample(plain, text, noise, 10, 3.0)) < 1e-4


@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_compiles_to_one_graph(checkpointing):
    model, eager = new_model(), new_model()
    config = RunConfig(activation_checkpointing=checkpointing)
    net = distribute(model, World(), config, blocks=model.blocks)
    for each in (torch.compile(net, fullgraph=True, backend="eager"), eager):
        prior.prior_loss(each, *inputs(), torch.arange(6) < 2).loss.backward()
    assert_same_gradients(model, eager)


def test_activation_checkpointing_saves_less_for_the_same_gradients():
    def run(checkpointing):
        model = new_model()
        config = RunConfig(activation_checkpointing=checkpointing)
        net = distribute(model, World(), config, blocks=model.blocks)
        with saved_activations() as saved:
            loss = prior.prior_loss(net, *inputs(count=256)).loss
        loss.backward()
        return model, sum(tensor.numel() for tensor in saved)

    (model, fewer), (expected, more) = run(True), run(False)
    assert_same_gradients(model, expected)
    assert fewer < more / 2


def test_the_original_model_takes_a_step_at_full_size():
    with torch.device("meta"):
        model = prior.PriorModel(**vars(prior.Config.create(preset="original").model))
        prior.prior_loss(model, *inputs(1024, 512), torch.rand(512) < 0.1).loss.backward()
    assert sum(parameter.grad.numel() for parameter in model.parameters()) == 899_770_624


def test_a_pass_is_counted_for_utilisation(capsys):
    model, world = new_model(), World(peak_flops=1e12)
    prior.prior_loss(distribute(model, world, RunConfig(), blocks=model.blocks), *inputs())
    weights = sum(parameter.numel() for parameter in model.parameters() if parameter.ndim == 2)
    assert world.flops == 6 * (6 * weights - 2 * 12 * 16)  # the input needs no gradient
    assert not capsys.readouterr().err


def test_the_network_is_plain_torch():
    image, text, t, _ = inputs()
    assert_plain_torch(new_model(), image, t, text)
