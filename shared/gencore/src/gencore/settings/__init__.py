"""Typed settings, resolved from a preset, then a file, then flags. Imports no torch."""

from gencore.settings.common import MachineConfig, RunConfig
from gencore.settings.flags import parse_flags, parse_training
from gencore.settings.schema import Count, Fraction, NonNegative, Positive, PositiveCount

__all__ = [
    "Count",
    "Fraction",
    "MachineConfig",
    "NonNegative",
    "Positive",
    "PositiveCount",
    "RunConfig",
    "parse_flags",
    "parse_training",
]
