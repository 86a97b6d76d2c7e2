"""The parts of a training step: spreading a model over ranks, updating it, and averaging it."""

from gencore.training.ema import EMA
from gencore.training.muon import Muon
from gencore.training.parallel import distribute, full_tensor, shard_like
from gencore.training.updates import Updater, fast_optimizer

__all__ = ["EMA", "Muon", "Updater", "distribute", "fast_optimizer", "full_tensor", "shard_like"]
