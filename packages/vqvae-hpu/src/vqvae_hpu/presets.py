"""What each preset changes. The defaults in config.py are the demo's."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "demo": {"max_steps": 1200, "global_batch_size": 8, "sample_every": 300, "save_every": 300},
    "small": {
        "model": {"ch_mult": (1, 1, 1), "vocab_size": 1024},
        "revive_every": 50,
        "perceptual_weight": 0.1,
        "perceptual_net": "timm/resnet18.a1_in1k",
        "max_steps": 1200,
        "global_batch_size": 4,
        "precision": "auto",
        "tf32": True,
        "source": {"fast_images": True},
    },
    "original": {
        "model": {"ch": 160, "ch_mult": (1, 1, 2, 2, 4), "num_res_blocks": 2}
        | {"vocab_size": 4096, "z_channels": 32},
        "image_size": 256,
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
        "num_epochs": 1000,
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
    },
}
