"""What each preset changes. The defaults of the settings themselves are the demo."""

from typing import Any

_DDPM_SCHEDULE = {
    "beta_start": 1e-4,
    "beta_end": 0.02,
    "num_diffusion_timesteps": 1000,
    "prediction_type": "epsilon",
}

PRESETS: dict[str, dict[str, Any]] = {
    "demo": {"max_steps": 2400, "global_batch_size": 8, "log_every": 100, "sample_every": 1200},
    "small": {
        "model": {"image_size": 32, "ch": 16, "ch_mult": (1, 2, 4), "num_groups": 4},
        "diffusion": _DDPM_SCHEDULE,
        "optim": {"lr": 3e-3},
        "sampling": {"sample_type": "generalized", "skip_type": "quad", "timesteps": 20},
        "evaluation": {"num": 2000},
        "lamda": 1.0,
        "random_flip": True,
        "ema_rate": 0.999,
        "max_steps": 10_000,
        "global_batch_size": 16,
        "precision": "auto",
        "tf32": True,
        "source": {"fast_images": True},
    },
    # cifar10.yml on 4 GPUs
    "original": {
        "model": {
            "image_size": 32,
            "ch": 128,
            "ch_mult": (1, 2, 2, 2),
            "num_res_blocks": 2,
            "attn_resolutions": (16,),
            "dropout": 0.1,
            "num_groups": 32,
        },
        "diffusion": _DDPM_SCHEDULE,
        "optim": {"optimizer": "Adam", "lr": 2e-4, "beta2": 0.999, "warmup_steps": 0},
        "sampling": {"sample_type": "generalized", "timesteps": 1000, "batch_size": 500},
        "evaluation": {"num": 50_000, "features": "inception"},
        "lamda": 1.0,
        "dataset": "CIFAR10",
        "ema_rate": 0.9999,
        "ema_warmup": False,
        "epochs": 1200,
        "max_steps": 1200 * (50_000 // 128),
        "snapshot_freq": 25,
        "global_batch_size": 128,
        "device_batch_size": 32,
        "seed": 1024,
        "workers": 4,
        "save_every": 2000,
        "sample_every": 10_000,
    },
}

# The rates of demo and small suit tiny networks from scratch, and would wreck a trained one.
FINE_TUNING = {"optim.optimizer": "Adam", "optim.lr": 1e-4}
