"""The outputs and checkpoints of the original code."""

from pathlib import Path

import numpy as np
import pytest
import torch
from tiny import SHAPE, assert_same, weights

import vqvae_hpu
from gencore import UserError
from gencore_testing import relative_error, replay_case
from vqvae_hpu.commands import export
from vqvae_hpu.data.masks import PALETTE
from vqvae_hpu.flags import Export

HERE = Path(__file__).parents[1]
CHECKPOINT = HERE / "checkpoints" / "checkpoint_step_5000.pth"


@pytest.fixture
def published(tmp_path):
    """A file laid out like vae_ch160v4096z32.pth."""
    state = vqvae_hpu.load(CHECKPOINT).state_dict()
    torch.save({k: v for k, v in state.items() if "mask_" not in k}, tmp_path / "vae.pth")
    return tmp_path / "vae.pth"


@pytest.mark.parametrize("case", sorted(HERE.glob("reference/*.json")), ids=lambda path: path.stem)
def test_case(case):
    replay_case(case)


def test_the_palette_is_the_originals():
    assert np.array_equal(PALETTE, np.load(HERE / "reference" / "masks.npz")["palette"])


def test_the_scripts_checkpoint_gives_its_recorded_outputs():
    example = np.load(HERE / "checkpoints" / "example.npz")
    image, mask = (torch.tensor(example[name]) / 127.5 - 1 for name in ("image", "mask"))
    model = vqvae_hpu.load(CHECKPOINT)
    output, tokens = model(image, mask), model.encode(image, mask)
    assert relative_error(output.reconstruction[..., ::4, ::4], example["reconstruction"]) < 1e-3
    assert relative_error(output.vq_loss, example["vq_loss"]) < 1e-3
    assert np.array_equal(torch.cat(tokens.image, 1), example["tokens"])
    assert np.array_equal(torch.cat(tokens.mask, 1), example["mask_tokens"])


def test_the_export_for_var_is_the_published_layout(published, tmp_path, capsys):
    export(Export(model=str(published), out=str(tmp_path / "ours")))
    export(Export(model=str(tmp_path / "ours"), out=str(tmp_path / "bare"), format="var"))
    assert_same(torch.load(tmp_path / "bare", weights_only=True), torch.load(published))
    assert "VQVAE(ch=32, vocab_size=16, z_channels=8" in capsys.readouterr().err
    with pytest.raises(UserError, match="mask_mode residual"):
        export(Export(model=str(CHECKPOINT), out=str(tmp_path / "x"), format="var"))


def test_weights_serve_other_resolutions(published):
    model = vqvae_hpu.load(published, image_size=512)
    assert model.v_patch_nums == (1, 2, 3, 4, 6, 9, 13, 18, 24, 32)
    model = vqvae_hpu.load(published, v_patch_nums=(1, 2))
    assert model.decode(*model.encode(torch.zeros(1, 3, 32, 32))).shape == (1, 3, 32, 32)
    with pytest.raises(UserError, match="multiple of 16"):
        vqvae_hpu.load(published, image_size=100)


@pytest.mark.parametrize("share", [0, 1, 4])
def test_both_scripts_checkpoints_load_once_their_scales_are_given(tmp_path, share):
    shape = {**SHAPE, "mask_mode": "filtered", "share_quant_resi": share}
    gan = vqvae_hpu.VQGAN(shape, perceptual_weight=0)
    state = {f"module.{k}": v for k, v in gan.vqvae.state_dict().items()}
    loss = {f"module.{k}": v for k, v in gan.state_dict().items() if k.startswith("disc")}
    loss["module.perceptual_loss.lin0"] = torch.ones(1)
    torch.save({"generator_state_dict": state, "discriminator_state_dict": loss}, tmp_path / "a")
    torch.save({"model_state_dict": state}, tmp_path / "b")
    with pytest.raises(UserError, match=r"4 scales.*--v-patch-nums"):
        vqvae_hpu.load(tmp_path / "a")
    sibling, script = (vqvae_hpu.load(tmp_path / n, v_patch_nums=(1, 2, 4, 8)) for n in "ab")
    assert_same(sibling.state_dict(), gan.vqvae.state_dict())
    assert (sibling.mask_mode, script.mask_mode) == ("filtered", "residual")


def test_published_weights_are_fine_tuned_on_a_plain_folder(published, photos, train):
    settings = {"data": photos, "vqvae_pretrained_path": published, "image_size": 32}
    with pytest.raises(UserError, match=r"`model\.vocab_size` 16, not 256"):  # the default
        train(**settings, **{"model.vocab_size": 256})
    settings |= {"model.ch_mult": (1, 1, 2, 2, 4), "model.vocab_size": 16}
    run_dir = train(**settings, max_steps=1, lr_warmup_steps=5)  # the first rate is 0
    tuned, start = weights(run_dir), torch.load(published)
    assert all(torch.equal(tuned[k], v) for k, v in start.items() if "hit" not in k)
    published.unlink()  # a resumed run no longer needs it
    assert vqvae_hpu.load(train(**settings, max_steps=2)).v_patch_nums == (1, 2)


def test_plain_weights_start_a_model_with_masks(train):
    plain = train("plain")
    settings = {"init_from": plain, "image_size": None, "max_steps": 1, "lr_warmup_steps": 5}
    start, masked = weights(plain), weights(train(mask_mode="filtered", **settings))
    assert_same(masked["mask_quantize.embedding.weight"], start["quantize.embedding.weight"])
    assert_same(masked["discriminator.main.0.weight"], start["discriminator.main.0.weight"])
    assert_same(masked["filter.weight"][:, :, 1, 1], torch.eye(8))
