"""A trained tokenizer, read from our files, VAR's or ControlVAR's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gencore import UserError
from gencore.runs import SavedModel, load_weights, read_model, read_torch_file
from vqvae_hpu.model import VQVAE
from vqvae_hpu.scales import PUBLISHED, fit_scales

PACKAGE = "vqvae-hpu"
DISCRIMINATOR = "discriminator."
_HITS = "ema_vocab_hit_SV"


def load(
    model: str | Path,
    device: str | torch.device = "cpu",
    *,
    image_size: int | None = None,
    v_patch_nums: Sequence[int] | None = None,
    ema_width: float | None = None,
) -> VQVAE:
    """The tokenizer in a run, an export, a Hub repository, or a checkpoint of VAR or ControlVAR.

    The weights also serve other resolutions: give the image size, or the scales themselves.
    """
    saved = with_scales(read_tokenizer(model, ema_width), model, image_size, v_patch_nums)
    return build(saved, model).to(device)


def read_tokenizer(model: str | Path, ema_width: float | None = None) -> SavedModel:
    """Its `description` holds the arguments of `VQVAE`, where `v_patch_nums` may be None."""
    saved = read_model(model, PACKAGE, ema_width)
    saved = saved or _from_original(read_torch_file(model), model)
    saved.description.setdefault("quant_conv_ks", 3)  # the first files of format 1 lack it
    return saved


def with_scales(
    saved: SavedModel, origin: str | Path, image_size: int | None, scales: Sequence[int] | None
) -> SavedModel:
    """`saved` with its own scales or with others, and then with a fresh record of usage."""
    shape, own = saved.description, saved.description["v_patch_nums"]
    rows = len(saved.tensors[f"quantize.{_HITS}"])
    if own is None and scales is None:
        raise UserError(
            f"{origin} was trained with {rows} scales, but does not record their sides. "
            "Give them with --v-patch-nums."
        )
    scales = fit_scales(scales, image_size, len(shape["ch_mult"]), own or ())
    tensors = dict(saved.tensors)
    if len(scales) != rows:
        if shape["share_quant_resi"] == 0:
            raise UserError(f"{origin} has weights for each of {rows} scales. Give that many.")
        fresh = {name for name in tensors if name.endswith(_HITS)}
        tensors |= {name: torch.zeros(len(scales), shape["vocab_size"]) for name in fresh}
    return replace(saved, tensors=tensors, description={**shape, "v_patch_nums": list(scales)})


def build(saved: SavedModel, origin: str | Path) -> VQVAE:
    with torch.random.fork_rng(devices=[]):
        vqvae = VQVAE(**saved.description)
    weights = {k: v for k, v in saved.tensors.items() if not k.startswith(DISCRIMINATOR)}
    load_weights(vqvae, weights, origin)
    return vqvae.eval().requires_grad_(False)


def _from_original(content: Mapping[str, Any], path: str | Path) -> SavedModel:
    """Bare weights, or a checkpoint of either script. None holds settings, so shapes must tell."""
    try:
        weights = _bare(
            content.get("generator_state_dict", content.get("model_state_dict", content))
        )
        if "model_state_dict" in content:  # this script's class has a filter that it never uses
            weights = {k: v for k, v in weights.items() if not k.startswith("filter.")}
        shape = _shape_of(weights)
        loss = _bare(content.get("discriminator_state_dict", {}))
    except (KeyError, AttributeError, ValueError, IndexError, ZeroDivisionError):
        raise UserError(
            f"{path} holds no weights of a multi-scale VQ-VAE. Give vae_ch160v4096z32.pth, a "
            "checkpoint of ControlVAR's tokenizer, or a run folder or export of this package."
        ) from None
    weights |= {name: value for name, value in loss.items() if name.startswith(DISCRIMINATOR)}
    step = content.get("step")
    return SavedModel(PACKAGE, weights, shape, step=step if isinstance(step, int) else 0)


def _bare(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    # Copied, since tensors in a checkpoint may be views of one storage.
    return {
        name.removeprefix("module."): value.to(
            torch.float32 if value.is_floating_point() else value.dtype, copy=True
        )
        for name, value in weights.items()
    }


def _shape_of(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    def count(prefix: str) -> int:
        return len({k.removeprefix(prefix).split(".")[0] for k in weights if k.startswith(prefix)})

    ch = len(weights["encoder.conv_in.weight"])
    levels = range(count("encoder.down."))
    vocab_size, z_channels = weights["quantize.embedding.weight"].shape
    shared = count("quantize.quant_resi.qresi_ls.") or min(1, count("quantize.quant_resi.qresi."))
    mask_mode = "filtered" if count("filter.") else "residual"
    has_ten_scales = len(weights[f"quantize.{_HITS}"]) == len(PUBLISHED)
    return {
        "ch": ch,
        "ch_mult": [len(weights[f"encoder.down.{i}.block.0.conv1.weight"]) // ch for i in levels],
        "num_res_blocks": count("encoder.down.0.block."),
        "vocab_size": vocab_size,
        "z_channels": z_channels,
        "using_znorm": False,
        "quant_resi": 0.5,
        "share_quant_resi": shared,
        "quant_conv_ks": weights["quant_conv.weight"].shape[-1],
        "mask_mode": mask_mode if count("mask_quantize.") else "none",
        "v_patch_nums": list(PUBLISHED) if has_ten_scales else None,
    }
