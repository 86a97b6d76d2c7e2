"""The fast forms against the plain ones, and what the modes really compute."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from gencore import UserError
from gencore.processes import World
from gencore_testing import assert_plain_torch
from mdt_latent import Config, DiT, denoise, edm_loss, heun_sample
from mdt_latent.build import optimizer_for
from mdt_latent.method.sizes import Route, backbone_sizes, default_route
from mdt_latent.method.token_dropping import TokenDropping

ROUTES = [Route(0.5, 1, 1)]
DECODER = {"decoder_depth": 1, "decoder_hidden_size": 8, "decoder_num_heads": 2}
MODES = {
    "plain": ({}, TokenDropping(16)),
    "masked": (DECODER, TokenDropping(16, mask_ratio=0.5)),
    "routed": ({"routes": ROUTES}, TokenDropping(16, routes=ROUTES)),
}
LABELS = torch.tensor([0, 4, 2])


def tiny(**settings):
    torch.manual_seed(0)
    return DiT(8, 2, 4, 16, 3, 2, num_classes=5, zero_init=False, **settings)


def loss_of(model, **tokens):
    torch.manual_seed(1)
    x, noise = torch.randn(2, 3, 4, 8, 8)
    return edm_loss(model, x, LABELS, sigma=torch.rand(3) + 0.1, noise=noise, **tokens).total.mean()


@pytest.mark.parametrize("mode", MODES)
def test_hooks_and_torch_func_work(mode):
    tokens = MODES[mode][1].draw(3, "cpu")
    inputs = torch.randn(3, 4, 8, 8), torch.ones(3), LABELS
    assert_plain_torch(
        tiny(**MODES[mode][0]), *inputs, tokens.get("keep"), tokens.get("route_keep")
    )


def test_guidance_in_one_batch_equals_two_passes():
    model, x, sigma = tiny(**DECODER), torch.randn(3, 4, 8, 8), torch.rand(3) + 0.1
    tokens = MODES["masked"][1].draw(3, "cpu")
    asked, free = (denoise(model, x, sigma, y, **tokens) for y in (LABELS, torch.full((3,), 5)))
    guided = denoise(model, x, sigma, LABELS, cfg_scale=2.5, **tokens)
    torch.testing.assert_close(guided, free + 2.5 * (asked - free))


def test_the_sampler_calls_the_model_once_for_each_slope():
    model, sizes = tiny(), []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    for scale in (1, 2):
        heun_sample(model, torch.randn(3, 4, 8, 8), LABELS, num_steps=3, cfg_scale=scale)
    assert sizes == [3] * 5 + [6] * 5


@pytest.mark.parametrize(
    ("mode", "gflops"), [("plain", 138.0), ("routed", 96.8), ("masked", 109.6)]
)
def test_dropped_tokens_cost_nothing(mode, gflops):
    routes = [default_route(12)] * (mode == "routed")
    with torch.device("meta"):
        model = DiT(
            **backbone_sizes("DiT-B/2"), routes=routes, decoder_depth=8 * (mode == "masked")
        )
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        model.to_empty(device="cpu")
        tokens = TokenDropping(256, 0.5 * (mode == "masked"), routes).draw(1, "cpu")
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as count:
            model(torch.empty(1, 4, 32, 32), torch.empty(1), torch.zeros(1).long(), **tokens)
    assert 3 * count.get_total_flops() / 1e9 == pytest.approx(gflops, rel=0.01)


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_runs_in_bfloat16(mode):
    model, tokens = tiny(**MODES[mode][0]), MODES[mode][1].draw(3, "cpu")
    expected = loss_of(model, **tokens)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(loss_of(model, **tokens), expected, atol=0, rtol=0.05)


def test_the_block_after_a_route_runs_without_autocast():
    model, types = tiny(routes=ROUTES), []
    for block in model.blocks:
        block.mlp.register_forward_hook(lambda *call: types.append(call[2].dtype))
    with torch.autocast("cpu", torch.bfloat16):
        loss_of(model, **MODES["routed"][1].draw(3, "cpu"))
    assert types == [torch.bfloat16, torch.bfloat16, torch.float32]


@pytest.mark.parametrize("routes", [[(0.5, 1, 3)], [(0.5, 2, 1)], [(0.5, 0, 1), (0.5, 1, 2)]])
def test_bad_routes_are_refused(routes):
    with pytest.raises(UserError, match="does not fit"):
        tiny(routes=routes)


def test_a_ratio_must_keep_some_tokens_and_drop_some():
    with pytest.raises(UserError, match="keeps 0 of"):
        TokenDropping(16, mask_ratio=0.97)
    with pytest.raises(UserError, match="keeps 16 of"):
        TokenDropping(16, routes=[Route(0.01, 0, 0)])
    with pytest.raises(ValueError, match="not both"):
        loss_of(tiny(routes=ROUTES), keep=LABELS[:, None], route_keep=[LABELS[:, None]])


def test_muon_evens_out_a_matrixs_update_and_leaves_the_condition_to_adamw():
    model, twin = tiny(), tiny()
    optimizers = (
        optimizer_for(model, Config(lr=0.01), World()),
        torch.optim.AdamW(twin.parameters(), 0.01, weight_decay=0),
    )
    before = model.blocks[0].attn.proj.weight.detach().clone()
    left, right = torch.linalg.qr(torch.randn(2, 16, 16)).Q
    for each, optimizer in zip((model, twin), optimizers, strict=True):
        loss_of(each).backward()
        each.blocks[0].attn.proj.weight.grad = left * torch.linspace(1, 10, 16) @ right
        optimizer.step()
    along = left.T @ (before - model.blocks[0].attn.proj.weight) @ right.T
    torch.testing.assert_close(along, along.diag().diag(), atol=1e-5, rtol=0)
    assert 0 < along.diag().max() < 2 * along.diag().min()
    torch.testing.assert_close(model.t_embedder.mlp[2].weight, twin.t_embedder.mlp[2].weight)
