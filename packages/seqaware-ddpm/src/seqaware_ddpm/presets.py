"""What each preset changes. The defaults of the settings themselves are the demo."""

from typing import Any

from gencore.settings import AS_ORIGINALS_READ, FOR_OWN_DATA

_DDPM_SCHEDULE = {
    "beta_start": 1e-4,
    "beta_end": 0.02,
    "num_diffusion_timesteps": 1000,
    "prediction_type": "epsilon",
}

# The rates below suit tiny networks from scratch, and would wreck a trained one.
_FINE_TUNING = {"optimizer": "adam", "lr": 1e-4}

PRESETS: dict[str, dict[str, Any]] = {
    "demo": {
        "max_steps": 2400,
        "global_batch_size": 8,
        "log_every": 100,
        "sample_every": 1200,
        "when": {"init_from": _FINE_TUNING},
    },
    "small": {
        **FOR_OWN_DATA,
        "usual_size": 32,
        "model": {"ch": 16, "ch_mult": (1, 2, 4), "num_groups": 4},
        "diffusion": _DDPM_SCHEDULE,
        "lr": 3e-3,
        "sampling": {"sample_type": "generalized", "skip_type": "quad", "timesteps": 20},
        "evaluation": {"num": 2000},
        "lamda": 1.0,
        "ema_decay": 0.999,
        "max_steps": 10_000,
        "global_batch_size": 16,
        "when": {"init_from": _FINE_TUNING},
    },
    "modern": {
        **FOR_OWN_DATA,
        "choose_size": True,
        "usual_size": 32,
        "model": {"architecture": "light", "ch": 32, "ch_mult": (1, 2, 3), "coarsening": None},
        # quad spends fewer timesteps than linear on noise that drowns the image.
        "diffusion": _DDPM_SCHEDULE
        | {"beta_schedule": "quad", "beta_end": None, "prediction_type": "v_prediction"},
        "lr": 3e-3,
        "cooldown_share": 0.5,
        "sampling": {
            "sample_type": "ipndm",
            "timesteps": 11,
            "sigma_min": 0.2,
            "sigma_max": None,
            "guidance": 2.0,
            "guidance_sigma_max": 1.5,  # as good as guiding all steps, in fewer network calls
        },
        "evaluation": {"num": 1000},
        "lamda": 0.0,
        "snr_gamma": 5.0,  # it hardly lowers the loss, but halves a short run's distance
        "augment": None,
        "ema_decay": 0.995,
        "max_steps": 10_000,
        "global_batch_size": 16,
        "sample_every": 2500,
        "val_share": None,
        # This sampler and weighting suit a short run from scratch, and not a trained model.
        "inherit": (
            "sampling.sigma_min",
            "sampling.sigma_max",
            "sampling.guidance",
            "sampling.guidance_sigma_max",
            "snr_gamma",
        ),
        "when": {"init_from": _FINE_TUNING | {"sampling.timesteps": 15}},
    },
    # cifar10.yml on 4 GPUs
    "original": {
        "source": AS_ORIGINALS_READ,
        "needs_data": True,
        "image_size": 32,
        "channels": 3,
        "model": {
            "channels": 3,
            "ch": 128,
            "ch_mult": (1, 2, 2, 2),
            "num_res_blocks": 2,
            "attn_resolutions": (16,),
            "dropout": 0.1,
            "num_groups": 32,
        },
        "diffusion": _DDPM_SCHEDULE,
        "optimizer": "adam",
        "lr": 2e-4,
        "betas": (0.9, 0.999),
        "warmup_steps": 0,
        "sampling": {"sample_type": "generalized", "timesteps": 1000, "batch_size": 500},
        "evaluation": {"num": 50_000, "features": "inception"},
        "lamda": 1.0,
        "dataset": "CIFAR10",
        "ema_decay": 0.9999,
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

_DDPM_UNET = PRESETS["original"]["model"] | {"architecture": "ddpm"}
del _DDPM_UNET["ch"], _DDPM_UNET["channels"]


def _size(ch: int, batch: int, warmup_steps: int, sigma_min: float, **sizes: Any) -> dict[str, Any]:
    optim = {"lr": 0.096 / ch, "warmup_steps": warmup_steps}
    sampling = {"sigma_min": sigma_min, "timesteps": 15, "guidance_sigma_max": None}
    return {"model": {"ch": ch, **sizes}, **optim, "sampling": sampling, "global_batch_size": batch}


# The larger sizes that --time-budget may choose, each with the fewest steps that it needs.
LADDER: list[tuple[dict[str, Any], int]] = [
    (_size(64, 32, 100, 0.1), 5_000),
    (
        _size(96, 128, 500, 0.05, num_res_blocks=2, attn_resolutions=(8,)) | {"unet_size": 64},
        20_000,
    ),
    (_size(128, 256, 1000, 0.0, **_DDPM_UNET), 60_000),
    (_size(256, 256, 1000, 0.0, **_DDPM_UNET), 200_000),
]
