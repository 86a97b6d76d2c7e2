"""What earlier versions of this package stored, in today's form."""

from typing import Any


def upgraded_model_config(config: dict[str, Any]) -> dict[str, Any]:
    """Converted weights used to record `data: null`, which only the demo's preset tells apart."""
    is_unknown = config.get("data") is None and config.get("preset") != "demo"
    return {key: value for key, value in config.items() if key != "data" or not is_unknown}
