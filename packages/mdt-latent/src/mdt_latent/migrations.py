"""What earlier versions of this package stored, in today's form."""

from typing import Any


def upgraded_description(description: dict[str, Any]) -> dict[str, Any]:
    """The first release knew only the DiT, with classes or nothing, and no statistics of a VAE."""
    kind = "class" if description["sizes"]["num_classes"] else "none"
    space = {"latents_mean": [], "latents_std": []} | description["space"]
    return {"architecture": "dit", "condition": {"kind": kind}} | description | {"space": space}
