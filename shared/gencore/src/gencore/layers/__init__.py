"""Faster forms of torch's layers for a CPU, swapped into a model from outside."""

from gencore.layers.cpu_kernels import is_tuned_for, swap_in_cpu_kernels
from gencore.layers.winograd import swap_in_winograd

__all__ = ["is_tuned_for", "swap_in_cpu_kernels", "swap_in_winograd"]
