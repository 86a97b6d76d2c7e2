"""What each preset changes. The defaults in config.py are the demo's."""

from collections.abc import Mapping
from typing import Any

from gencore.settings import AS_ORIGINALS_READ, FOR_OWN_DATA

# The values that leave out whatever diffusers' VQModel has no counterpart for.
AS_IN_DIFFUSERS = {"quant_resi": 0, "quant_conv_ks": 1, "using_znorm": False}
_ONE_SCALE = {f"model.{key}": value for key, value in AS_IN_DIFFUSERS.items()}
_ONE_SCALE |= {"model.share_quant_resi": 1}


def _when(one_scale: Mapping[str, Any] = {}, **others: Mapping[str, Any]) -> dict[str, Any]:
    single = {**_ONE_SCALE, "mask_mode": "none", **one_scale}
    return {**others, "single_scale": single, "continuous": single | {"model.levels": ()}}


PRESETS: dict[str, dict[str, Any]] = {
    "demo": {
        "max_steps": 1200,
        "global_batch_size": 8,
        "sample_every": 300,
        "save_every": 300,
        "when": _when({"model.ch_mult": (1, 1, 1), "global_batch_size": 4}),
    },
    "small": {
        **FOR_OWN_DATA,
        "model": {"ch_mult": (1, 1, 1), "vocab_size": 1024},
        "revive_every": 50,
        "perceptual_weight": 0.1,
        "perceptual_net": "timm/resnet18.a1_in1k",
        "max_steps": 1200,
        "global_batch_size": 4,
        # Its rate and its revival suit random weights, and would wreck trained ones.
        "when": _when(init_from={"lr": 5e-5, "revive_every": 0}),
    },
    "modern": {
        **FOR_OWN_DATA,
        "choose_size": True,
        "model": {"ch": 16, "ch_mult": (1, 1, 3), "norm_groups": 1, "light": True}
        | {
            "levels": (9, 7, 5, 5, 5),
            "quant_resi": 0,
            "share_quant_resi": 1,
            "quant_conv_ks": 1,
        },
        "usual_scales": (8,),
        "revive_every": 0,
        "disc_factor": 0.0,  # in a short run it raises the distance
        "optimizer": "muon",
        "lr": 3e-3,
        "weight_decay": 0.0,
        "max_steps": 10_000,
        "global_batch_size": 16,
        "sample_every": 2500,
        "val_share": None,
        "when": _when(init_from={"lr": 3e-3 / 5}),
    },
    "original": {
        "source": AS_ORIGINALS_READ,
        "needs_data": True,
        "model": {"ch": 160, "ch_mult": (1, 1, 2, 2, 4), "num_res_blocks": 2}
        | {"vocab_size": 4096, "z_channels": 32},
        "image_size": 256,
        "channels": 3,
        "random_flip": True,
        "mask_mode": "residual",
        "code_std": 1.0,
        "identity_init": False,
        "revive_every": 0,
        "pixel_loss": "l1",
        "pixel_weight": 1.0,
        "perceptual_weight": 1.0,
        "disc_start": 20_000,
        "disc_weight": 0.8,
        "disc_ndf": 64,
        "disc_num_layers": 3,
        "epochs": 1000,
        "global_batch_size": 32,
        "device_batch_size": 4,
        "lr": 1e-4,
        "betas": (0.9, 0.999),
        "max_grad_norm": None,
        "seed": 42,
        "workers": 8,
        "log_every": 5,
        "save_every": 5000,
        "val_interval": 1,
        "when": _when(),
    },
}


# A larger model has the capacity, and its run the time, to gain from a discriminator.
_ADVERSARIAL: dict[str, Any] = {"disc_factor": 1.0, "disc_start": 0.5, "disc_ndf": 64}
# VQGAN's reconstruction loss, since a discriminator without LPIPS makes pictures worse.
_ADVERSARIAL |= {
    "disc_weight": 0.8,
    "pixel_loss": "l1",
    "pixel_weight": 1.0,
    "perceptual_weight": 1.0,
}


def _size(ch: int) -> dict[str, Any]:
    model = {"ch": ch, "ch_mult": (1, 2, 4), "light": False, "norm_groups": 32}
    return {"model": model, "global_batch_size": ch, "lr": 0.048 / ch, **_ADVERSARIAL}


# The larger sizes that --time-budget may choose, each with the fewest steps that it needs. None is
# merely a wider light network, which reconstructs no better from the same codes.
LADDER: list[tuple[dict[str, Any], int]] = [(_size(64), 30_000), (_size(128), 100_000)]
