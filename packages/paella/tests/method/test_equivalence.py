"""The fast paths compute what the benchmarks' baseline does, and work at full size."""

import paella_baseline as baseline
import pytest
import torch

import paella
from gencore.layers import swap_in_cpu_kernels
from gencore.processes import World
from gencore.settings import RunConfig
from gencore.training import distribute
from gencore.training.flops import counting_flops
from gencore_testing import relative_error, saved_activations

SIZES = {"num_labels": 24, "c_hidden": 128, "c_clip": 12, "c_r": 8, "context_dim": 10}
SIZES |= {"down_levels": (1, 2, 1), "up_levels": (1, 1, 1), "num_heads": 2}


def new_model():
    """With every layer switched on: as they start, most would hide behind zeros."""
    torch.manual_seed(0)
    model = paella.DenoiseUNet(**SIZES)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def as_baseline(model):
    plain = baseline.UNet(**SIZES)
    plain.load_state_dict(model.state_dict())
    return plain


def inputs(grid=8, widths=(12, 10), length=5):
    """tokens, pooled and sequence."""
    torch.manual_seed(1)
    tokens = torch.randint(24, (2, grid, grid))
    return tokens, torch.randn(2, widths[0]), torch.randn(2, length, widths[1])


def loss_of(net, tokens, *text, drop=None):
    """It draws in the baseline's order."""
    r, noise = torch.rand(len(tokens)), torch.randint_like(tokens, 24)
    return paella.denoising_loss(net, tokens, *text, r, torch.rand(tokens.shape), noise, drop).loss


def assert_same_gradients(model, expected):
    for name, parameter in model.named_parameters():
        assert relative_error(parameter.grad, expected.get_parameter(name).grad) < 1e-3, name


@pytest.mark.parametrize("cpu_kernels", [False, True])
def test_the_loss_and_gradients_are_the_baselines(cpu_kernels):
    plain = as_baseline(model := new_model())
    if cpu_kernels:
        swap_in_cpu_kernels(model)
    loss, (expected, _) = loss_of(model, *inputs()), baseline.loss_and_logits(plain, *inputs())
    (loss + expected).backward()
    assert relative_error(loss, expected) < 1e-5
    assert_same_gradients(model, plain)


def test_the_samples_are_the_baselines():
    plain = as_baseline(model := new_model())
    options = {"size": (8, 8), "steps": 4, "guidance": 1.5}
    ours = paella.sample_tokens(model, *inputs()[1:], guidance_mode="three_way", **options)
    assert torch.equal(ours, baseline.sample(plain, *inputs()[1:], **options))


def test_the_sampler_projects_each_caption_once():
    model, calls = new_model(), []
    for name, layer in model.named_modules():
        if name.endswith(("attn2.to_k", "attn2.to_v")):
            layer.register_forward_hook(lambda layer, *_: calls.append(layer))
    paella.sample_tokens(model, *inputs()[1:], size=(8, 8), steps=3, guidance=2.0)
    assert len(calls) == len(set(calls)) == 4


@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_compiles_to_one_graph(checkpointing):
    model, eager = new_model(), new_model()
    config = RunConfig(activation_checkpointing=checkpointing)
    net = distribute(model, World(), config, blocks=model.layers())
    for each in (torch.compile(net, fullgraph=True, backend="eager"), eager):
        loss_of(each, *inputs(), drop=torch.tensor([True, False])).backward()
    assert_same_gradients(model, eager)


def test_activation_checkpointing_saves_less_for_the_same_gradients():
    def run(checkpointing):
        model = new_model()
        config = RunConfig(activation_checkpointing=checkpointing)
        net = distribute(model, World(), config, blocks=model.layers())
        with saved_activations() as saved:
            loss = loss_of(net, *inputs(grid=32))
        loss.backward()
        return model, sum(tensor.numel() for tensor in saved)

    (model, fewer), (expected, more) = run(True), run(False)
    assert_same_gradients(model, expected)
    assert fewer < more / 2


def test_the_original_model_takes_a_step_at_full_size():
    config = paella.Config.create(preset="original")
    with torch.device("meta"):
        model = paella.DenoiseUNet(config.num_codebook_vectors, **vars(config.unet))
        loss_of(model, *inputs(32, (2048, 2048), 77), drop=torch.rand(2) < 0.1).backward()
    assert sum(parameter.grad.numel() for parameter in model.parameters()) == 1_254_144_904


def test_a_pass_is_counted_for_utilisation(capsys):
    model, world = new_model(), World(peak_flops=1e12)
    net = distribute(model, world, RunConfig(), blocks=model.layers())
    with counting_flops() as forward:
        loss_of(new_model(), *inputs())
    loss_of(net, *inputs())
    assert world.flops == pytest.approx(3 * forward.get_total_flops(), rel=0.02)
    assert not capsys.readouterr().err
