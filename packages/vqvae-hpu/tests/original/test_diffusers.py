"""A tokenizer with one token map, and its export as diffusers' VQModel."""

import diffusers
import pytest
import torch
from tiny import SHAPE

import vqvae_hpu
from gencore import UserError
from gencore.runs import SavedModel, write_model
from gencore_testing import relative_error
from vqvae_hpu.commands import export
from vqvae_hpu.flags import Export

SINGLE = {**SHAPE, "v_patch_nums": (4,), "ch_mult": (1, 3, 2), "num_res_blocks": 2}
SINGLE |= {"quant_resi": 0, "quant_conv_ks": 1, "using_znorm": False, "mask_mode": "none"}


def exported(folder, **changes):
    """A model whose every weight is random, norms included, and the folder it was exported to."""
    torch.manual_seed(0)
    model = vqvae_hpu.VQVAE(**SINGLE | changes).requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(0.05 * torch.randn_like(parameter))
    write_model(SavedModel("vqvae-hpu", model.state_dict(), SINGLE | changes), folder / "ours")
    export(Export(model=str(folder / "ours"), out=str(folder / "theirs"), format="diffusers"))
    return model, folder / "theirs"


def test_diffusers_gives_our_tokens_and_pixels(tmp_path):
    ours, folder = exported(tmp_path)
    theirs, report = diffusers.VQModel.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert {file.suffix for file in folder.iterdir()} == {".json", ".safetensors", ".md", ".png"}
    images = torch.rand(4, 3, 16, 16) * 2 - 1
    (tokens,) = ours.encode(images).image
    assert len(tokens.unique()) > 4
    assert torch.equal(theirs.quantize(theirs.encode(images).latents)[2][2], tokens.flatten())
    assert relative_error(theirs(images).sample.clamp(-1, 1), ours.decode([tokens])) < 1e-4


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"v_patch_nums": (2, 4)}, "2 scales"),
        ({"quant_resi": 0.5}, "quant_resi 0.5"),
        ({"quant_conv_ks": 3}, "quant_conv_ks 3"),
        ({"using_znorm": True}, "using_znorm True"),
        ({"mask_mode": "filtered"}, "mask_mode filtered"),
        ({"ch_mult": (2,)}, "a ch_mult that does not start with 1"),
    ],
)
def test_a_model_that_does_not_map_is_refused(tmp_path, change, phrase):
    with pytest.raises(UserError, match=f"with {phrase}[.].*--single-scale"):
        exported(tmp_path, **{"ch_mult": (1,)} | change)
    assert not (tmp_path / "theirs").exists()


def test_an_export_replaces_an_export_and_nothing_else(tmp_path):
    _, folder = exported(tmp_path, ch_mult=(1,))
    exported(tmp_path, ch_mult=(1,), vocab_size=8)
    assert diffusers.VQModel.from_pretrained(folder).config.num_vq_embeddings == 8
    (folder / "config.json").write_text('{"_class_name": "UNet2DModel"}')
    for out in (folder, tmp_path, tmp_path / "ours"):
        with pytest.raises(UserError, match="holds other files"):
            export(Export(model=str(tmp_path / "ours"), out=str(out), format="diffusers"))


def test_one_flag_gives_a_single_scale_at_any_size(train):
    create = vqvae_hpu.Config.create
    demo = create(single_scale=True)
    original = create(single_scale=True, preset="original", data="anywhere")
    assert (demo.image_size, demo.v_patch_nums) == (32, (8,))
    assert (original.image_size, original.v_patch_nums, original.mask_mode) == (256, (16,), "none")
    run_dir = train(single_scale=True, max_steps=1)
    assert vqvae_hpu.load(run_dir, image_size=64).v_patch_nums == (16,)
    with pytest.raises(UserError, match="does not go with 2 scales"):
        create(single_scale=True, v_patch_nums=(4, 8))
    with pytest.raises(UserError, match=r"does not go with quant_resi 0\.5, quant_conv_ks 3"):
        train("tuned", single_scale=True, init_from=train("multi", max_steps=1))
