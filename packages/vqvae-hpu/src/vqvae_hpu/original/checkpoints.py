"""The checkpoints of VAR and ControlVAR."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gencore import UserError
from gencore.runs import SavedModel, read_torch_file
from vqvae_hpu.method.scales import PUBLISHED

DISCRIMINATOR = "discriminator."
HITS = "ema_vocab_hit_SV"


def read_original(path: str | Path) -> SavedModel:
    """Bare weights, or a checkpoint of either script. None holds settings, so shapes must tell."""
    content = read_torch_file(path)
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
    return SavedModel("vqvae-hpu", weights, shape, step=step if isinstance(step, int) else 0)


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
    has_ten_scales = len(weights[f"quantize.{HITS}"]) == len(PUBLISHED)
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
