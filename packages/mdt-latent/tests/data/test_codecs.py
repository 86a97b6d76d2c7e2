"""Each kind of autoencoder brings its own stride, channels and scaling."""

import diffusers
import pytest
import torch

import mdt_latent
from gencore import UserError
from mdt_latent.data import codecs
from mdt_latent.data.codecs import load_codec

TINY = {
    "encoder_block_out_channels": [8] * 3,
    "decoder_block_out_channels": [8] * 3,
    "num_encoder_blocks": [1] * 3,
    "num_decoder_blocks": [1] * 3,
    "latent_channels": 5,
}
DC = {
    "encoder_block_out_channels": [8, 16],
    "decoder_block_out_channels": [8, 16],
    "encoder_layers_per_block": [1, 1],
    "decoder_layers_per_block": [1, 1],
    "encoder_qkv_multiscales": [[], []],
    "decoder_qkv_multiscales": [[], []],
    "latent_channels": 8,
    "scaling_factor": 0.4,
}


@pytest.mark.parametrize(
    ("kind", "settings", "stride", "scale"),
    [("AutoencoderTiny", TINY, 4, 1.0), ("AutoencoderDC", DC, 2, 0.4)],
)
def test_a_model_trains_and_draws_through(kind, settings, stride, scale, train, photos, tmp_path):
    torch.manual_seed(0)
    network = getattr(diffusers, kind)(**settings).eval().requires_grad_(False)
    network.save_pretrained(tmp_path / "codec")
    codec, channels = load_codec(str(tmp_path / "codec"), "cpu"), settings["latent_channels"]
    images = torch.randint(256, (2, 3, 16, 24), dtype=torch.uint8)
    own = network.encode(images / 127.5 - 1, return_dict=False)[0]
    latents = codec.space().to_model(codec.encode(images), channels)
    torch.testing.assert_close(latents, scale * own, atol=1e-5, rtol=0)
    assert latents.shape == (2, channels, 16 // stride, 24 // stride)

    run = train(data=photos, codec=str(tmp_path / "codec"), image_size=32, max_steps=1)
    (tmp_path / "codec").rename(tmp_path / "gone")
    model = mdt_latent.load(run)
    drawn = model.generate(num=2, steps=2, decode=False)
    expected = 255 * ((network.decode(drawn / scale).sample + 1) / 2).clamp(0, 1)
    assert (model.generate(num=2, steps=2) - expected).abs().max() < 1.01


def test_a_network_that_is_no_autoencoder_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"_class_name": "UNet2DModel"}')
    with pytest.raises(UserError, match="it is a UNet2DModel, not an image autoencoder"):
        load_codec(str(tmp_path), "cpu")


@pytest.mark.parametrize(("gains", "allowed"), [(True, True), (True, False), (False, True)])
def test_a_cpu_takes_bfloat16_only_where_it_gains(gains, allowed, make_vae, monkeypatch):
    monkeypatch.setattr(codecs, "cpu_gains_by_bf16", lambda: gains)
    codec, images = load_codec(make_vae()[0], "cpu"), torch.randint(256, (2, 3, 8, 8)).byte()
    exact = codec.encode(images)
    codec.tune(None if allowed else False)
    error = (codec.encode(images) - exact).abs().max()
    assert 1e-4 < error < 0.1 if gains and allowed else error < 1e-5
