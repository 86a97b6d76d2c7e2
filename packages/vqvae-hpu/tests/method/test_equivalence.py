"""The fast forms give the plain ones' results, and the tools for large models work."""

import copy
from dataclasses import replace

import lpips
import pytest
import torch
import torchvision
import vqvae_hpu_baseline as plain
from tiny import SHAPE
from torch.utils._pytree import tree_leaves
from vqvae_hpu_cases import SIZES, Peer, make_gan

import gencore_equivalence as shared
from gencore_testing import relative_error
from vqvae_hpu import VQGAN, VQVAE, Config
from vqvae_hpu.build import describe
from vqvae_hpu.method.discriminator import DiscriminatorPass
from vqvae_hpu.method.layers import blocks_of
from vqvae_hpu.original.diffusers import vq_model_weights

TINY = SIZES["tiny"]
WIDE = replace(TINY, batch=4).but(ch=64)
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_close(actual, expected):
    """Each tensor on its own scale, but for those that are 0 up to rounding."""
    floor = 1e-6 * max(x.norm() for x in expected.values())
    assert actual.keys() == expected.keys()
    for name, x in expected.items():
        assert (actual[name] - x).norm() <= 1e-3 * x.norm() + floor, name


def as_the_original(gan, model, sizes):
    discriminator = plain.Discriminator(sizes.loss_width, sizes.disc_layers)
    discriminator.load_state_dict(gan.discriminator.state_dict())
    return plain.Trainer(model, discriminator, gan.perceptual)


@pytest.mark.parametrize("t", [0, 1], ids=["before disc_start", "after"])
def test_a_step_has_the_originals_losses_and_gradients(t):
    gan, model, (images, masks) = make_gan(WIDE), plain.Tokenizer(**WIDE.shape), WIDE.pictures(CPU)
    model.load_state_dict(gan.vqvae.state_dict())
    trainer = as_the_original(gan, model, WIDE)
    ours, (y, vq_loss) = gan.generator_loss(images, masks, t), model(images, masks)
    theirs = trainer.generator_loss(images, y, t) + vq_loss
    torch.autograd.backward([ours.total, theirs])
    assert relative_error(ours.total, theirs) < 1e-4
    assert_close(gradients(gan.vqvae), gradients(model))
    assert_close(gan.vqvae.state_dict(), model.state_dict())  # with the usage counts

    trainer.discriminator.zero_grad()  # the original lets the generator's gradients leak
    ours = gan.discriminator_loss([images], [ours.output.reconstruction], t)
    theirs = trainer.discriminator_loss(images, y, t)
    torch.autograd.backward([ours.total, theirs])
    assert ours.total.item() == pytest.approx(theirs.item(), rel=1e-5)
    if t:
        assert_close(gradients(gan.discriminator), gradients(trainer.discriminator))


def test_a_single_scale_step_has_the_loss_and_gradients_of_diffusers():
    sizes = TINY.single_scale()
    gan, peer, (images, masks) = make_gan(sizes), Peer(**sizes.shape), sizes.pictures(CPU)
    peer.model.load_state_dict(vq_model_weights(gan.vqvae.state_dict(), levels=3))
    ours, (y, vq_loss) = gan.generator_loss(images, None, 1).total, peer(images, masks)
    theirs = as_the_original(gan, peer, sizes).generator_loss(images, y, 1) + vq_loss
    torch.autograd.backward([ours, theirs])
    assert relative_error(ours, theirs) < 1e-4
    assert_close(vq_model_weights(gradients(gan.vqvae), levels=3), gradients(peer.model))


def test_reconstructions_are_the_originals():
    sizes = WIDE.but(mask_mode="none")
    ours, theirs = VQVAE(**sizes.shape), plain.Tokenizer(**sizes.shape)
    theirs.load_state_dict(ours.state_dict())
    images, _ = sizes.pictures(CPU)
    assert relative_error(ours.decode(*ours.encode(images)), theirs.reconstruct(images)) < 1e-4


def test_the_benchmarks_lpips_is_the_librarys(monkeypatch):
    ours, trunk = plain.LPIPS(64), torch.nn.Module()
    trunk.features = [layer for stage in ours.stages for layer in stage]
    monkeypatch.setattr(torchvision.models, "vgg16", lambda pretrained: trunk)
    library = lpips.LPIPS(net="vgg", verbose=False)
    for weigh, linear in zip(ours.weighers, library.lins, strict=True):
        weigh.load_state_dict(linear.model[-1].state_dict())
    assert relative_error(ours(*TINY.pictures(CPU)), library(*TINY.pictures(CPU)).flatten()) < 1e-6


@pytest.mark.parametrize("mode", ["none", "residual", "filtered"])
def test_the_training_pass_compiles_to_one_graph(mode):
    images, masks = torch.rand(2, 2, 3, 16, 16) * 2 - 1
    model = VQVAE(
        **SHAPE | {"v_patch_nums": (3, 8)}, mask_mode=mode, entropy_weight=0.1 * (mode == "none")
    )
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(images, masks), model(images, masks))
    assert model.quantize.scales_counted == 4


def test_the_discriminators_pass_compiles_to_one_graph():
    d_pass, (reals, fakes) = DiscriminatorPass(make_gan(TINY).discriminator), TINY.pictures(CPU)
    compiled = torch.compile(d_pass, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled([reals], [fakes]), d_pass([reals], [fakes]))


def test_activation_checkpointing_saves_less_for_the_same_gradients():
    start, gans = make_gan(WIDE), []

    def new_model():
        gans.append(copy.deepcopy(start))
        return gans[-1].vqvae

    def loss_of(net):
        return gans[-1].generator_loss(*WIDE.pictures(CPU), 1, net=net).total

    def is_no_weight(tensor):
        return tensor.shape[:1] in [(4,), (8,)]

    shared.assert_checkpointing_saves_half(new_model, blocks_of, loss_of, is_no_weight)


def test_the_original_model_takes_a_step_at_full_size():
    config = Config.create(preset="original", data="anywhere")
    with torch.device("meta"):
        gan = VQGAN(describe(config), perceptual_net=plain.LPIPS(64))
        images = torch.empty(config.device_batch_size, 3, 256, 256)
    g = gan.generator_loss(images, images, gan.disc_start)
    d = gan.discriminator_loss([images], [g.output.reconstruction], gan.disc_start)
    (g.total + d.total).backward()
    assert sum(x.numel() for x in gradients(gan.vqvae).values()) == 109_116_419
    assert sum(x.numel() for x in gradients(gan.discriminator).values()) == 2_765_633


def test_both_networks_count_towards_utilisation():
    gan, (images, masks) = make_gan(TINY), TINY.pictures(CPU)

    def total(outputs):
        return sum(x.sum() for x in tree_leaves(outputs) if getattr(x, "requires_grad", False))

    shared.assert_meters_a_real_pass(
        lambda: copy.deepcopy(gan.vqvae), blocks_of, lambda net: total(net(images, masks))
    )
    shared.assert_meters_a_real_pass(
        lambda: DiscriminatorPass(copy.deepcopy(gan.discriminator)),
        lambda _: (),
        lambda net: total(net([images], [masks])),
    )
