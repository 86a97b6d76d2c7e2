"""A model of one scale as diffusers' `VQModel` or `AutoencoderKL`: the same layers, renamed."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vqvae_hpu.method.layers import GROUPS
from vqvae_hpu.method.vqvae import VQVAE

_NAMES = {
    r"\.(down|up)\.(\d+)\.": r".\1_blocks.\2.",
    r"\.(down|up)sample\.": r".\1samplers.0.",
    r"\.mid\.block_1\.": ".mid_block.resnets.0.",
    r"\.mid\.block_2\.": ".mid_block.resnets.1.",
    r"\.mid\.attn_1\.": ".mid_block.attentions.0.",
    r"\.block\.": ".resnets.",
    r"\.attn\.": ".attentions.",
    r"\.nin_shortcut\.": ".conv_shortcut.",
    r"\.norm\.": ".group_norm.",
    r"\.norm_out\.": ".conv_norm_out.",
}


def for_diffusers(
    vqvae: VQVAE, shape: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Its config and weights. `shape` holds the arguments of `VQVAE`."""
    config = vq_model_config(shape)
    if shape.get("continuous"):
        mean, deviation = vqvae.quantize.statistics()
        config |= {"_class_name": "AutoencoderKL", "scaling_factor": 1 / deviation}
        config["shift_factor"] = mean
        del config["num_vq_embeddings"]
    # The layers that a light model lacks get zeros, with which they do nothing.
    with torch.random.fork_rng(devices=[]):
        full = VQVAE(**{**shape, "light": False}).state_dict()
    weights = {name: torch.zeros_like(tensor) for name, tensor in full.items()} | vqvae.state_dict()
    return config, vq_model_weights(weights, len(shape["ch_mult"]))


def vq_model_config(shape: Mapping[str, Any]) -> dict[str, Any]:
    """From the arguments of `VQVAE`. Both models take and give pixels in [-1, 1]."""
    halvings = len(shape["ch_mult"]) - 1
    return {
        "_class_name": "VQModel",
        "_diffusers_version": "0.35.0",
        "sample_size": shape["v_patch_nums"][-1] * 2**halvings,
        "block_out_channels": [shape["ch"] * factor for factor in shape["ch_mult"]],
        "down_block_types": ["DownEncoderBlock2D"] * halvings + ["AttnDownEncoderBlock2D"],
        "up_block_types": ["AttnUpDecoderBlock2D"] + ["UpDecoderBlock2D"] * halvings,
        "layers_per_block": shape["num_res_blocks"],
        "norm_num_groups": shape.get("norm_groups", GROUPS),
        "latent_channels": shape["z_channels"],
        "num_vq_embeddings": shape["vocab_size"],
        "scaling_factor": 1.0,
    }


def vq_model_weights(weights: Mapping[str, Tensor], levels: int) -> dict[str, Tensor]:
    """From the state dict of `VQVAE`."""
    renamed = {}
    for name, tensor in weights.items():
        if name.startswith("quantize.") and name != "quantize.embedding.weight":
            continue  # statistics, and convolutions whose share is 0
        # VAR numbers the decoder's levels from the finest, and diffusers from the coarsest.
        name = re.sub(r"(?<=\.up\.)\d+", lambda level: str(levels - 1 - int(level[0])), name)
        for ours, theirs in _NAMES.items():
            name = re.sub(ours, theirs, name)
        owner, layer, kind = f".{name}".rsplit(".", 2)
        if layers := {"qkv": ["to_q", "to_k", "to_v"], "proj_out": ["to_out.0"]}.get(layer):
            parts = (tensor.flatten(1) if kind == "weight" else tensor).chunk(len(layers))
            for linear, part in zip(layers, parts, strict=True):
                renamed[f"{owner[1:]}.{linear}.{kind}"] = part
        else:
            renamed[name] = tensor
    return renamed
