"""Convolutions that give torch's results with less arithmetic."""

from gencore.layers.convolutions import Conv3x3, convolve_doubled, is_tuned_for

__all__ = ["Conv3x3", "convolve_doubled", "is_tuned_for"]
