"""The parts of a training step: spreading a model over ranks, updating it, and averaging it."""

from gencore.training.ema import EMA
from gencore.training.parallel import distribute
from gencore.training.updates import Updater, fast_optimizer

__all__ = ["EMA", "Updater", "distribute", "fast_optimizer"]
