"""What each preset changes. The defaults of the settings themselves are the demo."""

from typing import Any

from gencore.settings import AS_ORIGINALS_READ, FOR_OWN_DATA

CLIP = "open_clip:ViT-H-14/laion2b_s32b_b79k"
SMALL_TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SMALL_IMAGE_ENCODER = "facebook/dinov2-small"

PRESETS: dict[str, dict[str, Any]] = {
    "demo": {"max_steps": 1500, "global_batch_size": 128, "log_every": 100},
    "small": {
        **FOR_OWN_DATA,
        "demo_encoders": False,
        "model": {"hidden_dim": 448, "time_dim": 64, "num_blocks": 2},
        "text_length": None,
        "cache": True,
        "normalize": True,
        "max_steps": 3000,
        "global_batch_size": 128,
        "weight_decay": 0.1,
        "ema_decay": 0.997,
        "ema_start": 500,
        "when": {"time_budget": {"cooldown_share": 0.5}},
    },
    "original": {
        "source": AS_ORIGINALS_READ,
        "needs_data": True,
        "demo_encoders": False,
        "model": {"hidden_dim": 1280, "time_dim": 64, "num_blocks": 48},
        "filter": {
            "min_size": 512,
            "max_pwatermark": 0.5,
            "aesthetic_threshold": 5.0,
            "unsafe_threshold": 0.99,
        },
        "text_encoder": CLIP,
        "image_encoder": CLIP,
        "image_size": 224,
        "max_steps": 500_000,
        "global_batch_size": 512,
        "lr": 3e-4,
        "warmup_steps": 10_000,
        "ema_decay": 0.999,
        "ema_start": 5000,
        "precision": "fp16",
        "workers": 8,
        "save_every": 500,
        "keep_last": 2,
        "sample_every": 5000,
        "wandb_name": "prior_v1",
    },
}
