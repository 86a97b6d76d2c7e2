"""The fast paths compute what the benchmarks' baselines compute."""

import re

import mdt_latent_baseline as baseline
import pytest
import torch
from mdt_latent_cases import SIZES, peer

import gencore_equivalence as shared
from gencore_equivalence import outcome
from mdt_latent import Config, DiT, choose_tokens, edm_loss, heun_sample
from mdt_latent.method.token_dropping import TokenDropping

TINY = SIZES["tiny"]
LABELS = torch.tensor([0, 1000, 7])
each_mode = pytest.mark.parametrize("mode", ["plain", "masked", "routed"])
PEER_NAMES = {
    r"^pos_embed\.": "x_embedder.",
    r".*timestep_embedder\.linear_1": "t_embedder.mlp.0",
    r".*timestep_embedder\.linear_2": "t_embedder.mlp.2",
    r".*class_embedder": "y_embedder",
    r"^transformer_": "",
    r"norm1\.linear": "adaLN_modulation.1",
    r"attn1\.to_out\.0": "attn.proj",
    r"attn1\.to_[qkv]": "attn.qkv",
    r"ff\.net\.0\.proj": "mlp.fc1",
    r"ff\.net\.2": "mlp.fc2",
    r"proj_out_1": "final_layer.adaLN_modulation.1",
    r"proj_out_2": "final_layer.linear",
}


def twins(mode):
    """Ours and the baseline, with the same weights, none of them zero."""
    torch.manual_seed(0)
    ours, plain = DiT(**TINY.model(mode)), baseline.DiT(**TINY.model(mode))
    ours.load_state_dict(plain.state_dict())
    return ours, plain


def inputs():
    """Latents, noise levels, noise and the tokens' scores."""
    torch.manual_seed(1)
    return *baseline.draw(torch.randn(3, 8, 8, 8)), torch.rand(3, 16)


def our_loss(net, mode):
    latents, sigma, noise, scores = inputs()
    tokens = {
        "masked": {"keep": choose_tokens(scores, 0.5, "masked")},
        "routed": {"route_keep": [choose_tokens(scores, 0.5, "routed")]},
    }.get(mode, {})
    return edm_loss(net, latents, LABELS, sigma=sigma, noise=noise, **tokens).total.mean()


def parts(mode):
    """The arguments of the shared checks."""
    return (
        lambda: twins(mode)[0],
        lambda model: [*model.blocks, *model.decoder_blocks],
        lambda net: our_loss(net, mode),
    )


@each_mode
def test_a_step_has_the_originals_loss_and_gradients(mode):
    (ours, plain), (latents, sigma, noise, scores) = twins(mode), inputs()
    scores = None if mode == "plain" else scores
    expected = baseline.loss(plain, latents, LABELS, sigma, noise, scores, mode == "masked")
    torch.testing.assert_close(
        outcome(our_loss(ours, mode), ours), outcome(expected, plain), atol=1e-6, rtol=1e-4
    )


def test_a_step_has_the_loss_and_gradients_of_diffusers():
    (ours, _), theirs = twins("plain"), peer(TINY).eval()  # in training it drops classes
    embedder = theirs.transformer_blocks[0].norm1.emb
    embedder.time_proj.downscale_freq_shift = 0  # as in DiT's own code
    for block in theirs.transformer_blocks:
        block.norm1.emb = embedder

    def counterpart(tensors, name):
        third = re.search(r"to_([qkv])", name)
        for pattern, replacement in PEER_NAMES.items():
            name = re.sub(pattern, replacement, name)
        return tensors[name].chunk(3)["qkv".index(third[1])] if third else tensors[name]

    theirs.load_state_dict({n: counterpart(ours.state_dict(), n) for n in theirs.state_dict()})
    latents, sigma, noise, _ = inputs()
    loss = baseline.loss(lambda x, t, y, _: theirs(x, t, y).sample, latents, LABELS, sigma, noise)
    found, expected = outcome(our_loss(ours, "plain"), ours), outcome(loss, theirs)
    torch.testing.assert_close(
        {name: counterpart(found, name) for name in expected}, expected, atol=1e-6, rtol=1e-4
    )


@pytest.mark.parametrize("mode", ["plain", "masked"])
def test_the_sampler_gives_the_originals_samples(mode):
    (ours, plain), noise = twins(mode), torch.randn(3, 4, 8, 8)
    expected = baseline.sample(plain, noise, LABELS, 4, 1.5)
    found = heun_sample(ours, noise, LABELS, num_steps=4, cfg_scale=1.5)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("mode", "checkpointing"),
    [("plain", False), ("masked", False), ("routed", False), ("routed", True)],
)
def test_there_is_no_graph_break(mode, checkpointing):
    shared.assert_compiles_to_one_graph(*parts(mode), checkpointing=checkpointing)


@each_mode
def test_activation_checkpointing_saves_less_for_the_same_gradients(mode):
    shared.assert_checkpointing_saves_half(*parts(mode))


@pytest.mark.parametrize(
    ("mode", "millions"), [("plain", 130.5), ("routed", 130.5), ("masked", 175.9)]
)
def test_the_original_preset_steps_at_full_size(mode, millions):
    config = Config.from_layers({"preset": "original", "mode": mode})
    ratio, routes = config.token_dropping()
    sizes = vars(config.model) | ({} if ratio else {"decoder_depth": 0})
    assert (sizes.pop("architecture"), sizes.pop("coarsening")) == ("dit", 1)
    with torch.device("meta"):
        model, latents = DiT(**sizes, routes=routes), torch.empty(256, 4, 32, 32)
        sigma, labels = torch.empty(256), torch.empty(256, dtype=torch.int64)
    tokens = TokenDropping(256, ratio, routes).draw(256, latents.device)
    edm_loss(model, latents, labels, sigma=sigma, noise=latents, **tokens).total.mean().backward()
    assert round(sum(p.numel() for p in model.parameters()) / 1e6, 1) == millions
    assert all(p.grad.shape == p.shape for p in model.parameters() if p.requires_grad)


@each_mode
def test_a_pass_counts_its_arithmetic(mode):
    shared.assert_meters_a_real_pass(*parts(mode))
