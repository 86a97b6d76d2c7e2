"""Each fast form equals its plain one, and the perceptual networks stay frozen."""

import json
import math

import lpips
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from safetensors.torch import save_file
from tiny import SHAPE

from gencore import UserError
from gencore_testing import relative_error
from vqvae_hpu import VQGAN, VQVAE, MultiScaleQuantizer
from vqvae_hpu.method.quantizer import Resize


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    """A timm model's folder, with random weights."""
    folder = tmp_path_factory.mktemp("backbone")
    torch.manual_seed(0)
    model = timm.create_model("test_resnet")
    save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": "test_resnet", "pretrained_cfg": model.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def pair():
    torch.manual_seed(0)
    return torch.rand(2, 2, 3, 16, 16) * 2 - 1


@pytest.mark.parametrize("mode", ["none", "residual", "filtered"])
def test_the_generators_loss_equals_the_plain_form(mode, backbone):
    images, masks = pair()
    options = {"perceptual_net": backbone, "perceptual_weight": 3, "disc_num_layers": 1}
    gan = VQGAN({**SHAPE, "mask_mode": mode}, disc_start=0, disc_ndf=8, **options)
    fast = gan.generator_loss(images, masks, 0)
    fast.total.backward()
    assert all(parameter.grad is None for parameter in gan.discriminator.parameters())

    output = gan.vqvae(images, masks)
    pairs = [(images, output.reconstruction), (masks, output.mask_reconstruction)]
    pairs = pairs[: 1 + (mode == "filtered")]
    nll = sum((x - y).abs().mean() + 3 * gan.perceptual(x, y).mean() for x, y in pairs) / len(pairs)
    g_loss = -sum(gan.discriminator(y).mean() for _, y in pairs) / len(pairs)
    last = gan.vqvae.decoder.conv_out.weight
    of_nll, of_g = (torch.autograd.grad(x, last, retain_graph=True)[0] for x in (nll, g_loss))
    d_weight = 0.8 * of_nll.norm() / (of_g.norm() + 1e-4)
    total = nll + d_weight * g_loss + output.vq_loss
    parameters = list(gan.vqvae.parameters())
    plain = torch.cat([x.flatten() for x in torch.autograd.grad(total, parameters)])
    assert relative_error(fast.total, total) < 1e-5
    assert relative_error(fast.d_weight, d_weight) < 1e-4
    assert relative_error(torch.cat([p.grad.flatten() for p in parameters]), plain) < 1e-4


@pytest.mark.parametrize(("source", "target", "mode"), [(16, 13, "area"), (5, 16, "bicubic")])
def test_resizing_by_matrices_equals_interpolation(source, target, mode):
    torch.manual_seed(0)
    x = torch.randn(2, 3, source, source, requires_grad=True)
    results = Resize(source, target, mode)(x), F.interpolate(x, (target, target), mode=mode)
    assert relative_error(*results) < 1e-6
    assert relative_error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in results)) < 1e-6


def test_the_entropy_term_prefers_a_spread_of_codes():
    quantizer = MultiScaleQuantizer(4, 4, (1,), quant_resi=0, entropy_weight=0.5)
    quantizer.embedding.weight.data = torch.eye(4)
    spread = torch.eye(4)[..., None, None]
    assert quantizer(spread).loss.item() == pytest.approx(-0.5 * math.log(4), abs=1e-4)
    assert quantizer(spread[[0, 0, 0, 0]]).loss.item() == pytest.approx(0, abs=1e-4)


def test_encoding_leaves_the_usage_counts_alone():
    model = VQVAE(**SHAPE).train()
    model.encode(pair()[0])
    assert not model.quantize.ema_vocab_hit_SV.any() and not model.quantize.scales_counted


def test_lpips_from_a_local_trunk_is_the_librarys_and_stays_frozen(tmp_path, monkeypatch):
    torch.manual_seed(0)
    trunk = torch.nn.Module()  # without VGG's classifier, which takes seconds to initialise
    layers = torchvision.models.vgg.make_layers, torchvision.models.vgg.cfgs["D"]
    monkeypatch.setattr(torchvision.models, "vgg16", lambda pretrained: trunk)
    trunk.features = layers[0](layers[1])
    torch.save(trunk.state_dict(), tmp_path / "vgg16.pth")
    expected = lpips.LPIPS(net="vgg", verbose=False)(*pair()).flatten()
    trunk.features = layers[0](layers[1])

    gan = VQGAN(SHAPE, perceptual_net=f"vgg:{tmp_path}/vgg16.pth").train()
    distances = gan.perceptual(*pair())
    assert torch.equal(distances, expected) and not distances.requires_grad
    assert {key.partition(".")[0] for key in gan.state_dict()} == {"vqvae", "discriminator"}


def test_without_vgg_the_error_names_the_alternatives():
    with pytest.raises(UserError, match=r"no network.*vgg:PATH.*timm/.*--perceptual-weight 0"):
        VQGAN(SHAPE)


def test_wrong_inputs_are_explained():
    images, masks = pair()
    model = VQVAE(**SHAPE, mask_mode="residual")
    tokens = model.encode(images, masks)
    for call, phrase in [
        (lambda: model(images), "needs a mask"),
        (lambda: model(images[..., :8], masks), r"\(B, 3, 16, 16\)"),
        (lambda: model(images, masks[:1]), "their images' shape"),
        (lambda: model.decode(tokens.image), "with mask tokens"),
        (lambda: model.decode(tokens.image[:2], tokens.mask), r"\[1, 4, 16, 64\]"),
    ]:
        with pytest.raises(UserError, match=phrase):
            call()
