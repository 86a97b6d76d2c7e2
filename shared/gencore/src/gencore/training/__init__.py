"""The parts of a training step: spreading a model over ranks, updating it, and averaging it."""

from gencore.training.augmentation import AUGMENT_LABEL_COUNT, augment, may_overfit
from gencore.training.ema import EMA
from gencore.training.flops import counting_flops
from gencore.training.optimizers import Muon, fast_optimizer, make_optimizer
from gencore.training.parallel import distribute, full_tensor, shard_like
from gencore.training.updates import Updater

__all__ = [
    "AUGMENT_LABEL_COUNT",
    "EMA",
    "Muon",
    "Updater",
    "augment",
    "counting_flops",
    "distribute",
    "fast_optimizer",
    "full_tensor",
    "make_optimizer",
    "may_overfit",
    "shard_like",
]
