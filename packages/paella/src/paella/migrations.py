"""What earlier versions of this package stored, in today's form."""

from typing import Any


def upgraded_model_config(config: dict[str, Any]) -> dict[str, Any]:
    """Before `eval_features` was a setting, the preset's name chose them."""
    is_original = config.get("preset") == "original"
    return config and {"eval_features": "inception" if is_original else "dinov2"} | config
