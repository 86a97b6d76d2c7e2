"""What earlier versions of this package stored, in today's form."""

from typing import Any


def upgraded_description(description: dict[str, Any]) -> dict[str, Any]:
    """The first files had only kernels of side 3 around the quantizer, and did not say so."""
    return description | {"quant_conv_ks": description.get("quant_conv_ks", 3)}
