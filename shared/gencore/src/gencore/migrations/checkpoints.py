"""The states of a checkpoint's parts, as earlier releases saved them."""

from typing import Any


def upgraded_moments(moments: dict[str, Any]) -> dict[str, Any]:
    """One parameter's optimizer state. The first Muon called its mean gradient momentum."""
    return {"exp_avg" if name == "momentum" else name: value for name, value in moments.items()}
