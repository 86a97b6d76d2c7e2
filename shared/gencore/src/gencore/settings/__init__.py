"""Typed settings, resolved from a preset, then a file, then flags. Imports no torch."""

from typing import TYPE_CHECKING

from gencore.lazy import export_lazily
from gencore.settings.common import MachineConfig, RunConfig
from gencore.settings.schema import Count, Fraction, NonNegative, Positive, PositiveCount

if TYPE_CHECKING:
    from gencore.settings.flags import ModelChoice, parse_flags, parse_training

__all__ = [
    "Count",
    "Fraction",
    "MachineConfig",
    "ModelChoice",
    "NonNegative",
    "Positive",
    "PositiveCount",
    "RunConfig",
    "parse_flags",
    "parse_training",
]

# Models and benchmarks need the types above, but neither tyro nor YAML.
export_lazily(__name__, {"flags": ["ModelChoice", "parse_flags", "parse_training"]})
