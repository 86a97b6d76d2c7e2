"""The settings of the optimizer, its schedule and the EMA, which all five packages share."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

from gencore.errors import UserError
from gencore.settings.common import RunConfig
from gencore.settings.schema import BelowOne, Fraction, NonNegative, Positive


@dataclass(frozen=True, kw_only=True)
class TrainingConfig(RunConfig):
    """Adds the settings of the optimizer and the EMA. A package restates defaults that differ."""

    optimizer: Literal["adamw", "adam", "rmsprop", "sgd", "muon"] = "adamw"
    """muon orthogonalises the updates of the hidden weights, and leaves the rest to AdamW."""
    lr: NonNegative = 1e-3
    """The learning rate after the warm-up."""
    warmup_steps: NonNegative = 0.0
    """Steps over which the rate rises; below 1, a share of the run."""
    cooldown_share: Fraction = 0.0
    """Over this last share of the run, the rate falls to a twentieth."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.99)
    """Decay rates of the mean gradient, which is sgd's momentum, and of its square."""
    eps: Positive = 1e-8
    """Adam's epsilon."""
    amsgrad: bool = False
    """Use the AMSGrad variant of the optimizer adam."""
    weight_decay: NonNegative = 0.0
    """Weight decay, on every parameter."""
    max_grad_norm: Positive | None = 1.0
    """Gradients are clipped to this norm, once per update."""
    ema_decay: Fraction = 0.99
    """Decay of the weights' exponential moving average (EMA), which samples and is exported.
    0 keeps no EMA."""
    ema_warmup: bool = True
    """Use a lower decay at first, so that the EMA soon forgets the initial weights."""

    FIXED: ClassVar[tuple[str, ...]] = (*RunConfig.FIXED, "optimizer", "amsgrad")

    def resolved(self) -> Self:
        config = super().resolved()
        if config.optimizer == "muon" and config.fused_adamw:
            raise UserError("--fused-adamw needs --optimizer adamw.")
        if config.amsgrad and config.optimizer != "adam":
            raise UserError("`amsgrad` is a variant of Adam. Give --optimizer adam.")
        if math.isinf(config.warmup_steps):
            raise UserError("`warmup_steps` must be finite.")
        return config

    def in_steps(self, amount: float) -> int:
        """An amount below 1 is a share of the run."""
        return int(amount * self.first_length() if amount < 1 else amount)

    def warmup(self, step: int) -> float:
        """The warm-up's factor on the learning rate at a step, counted from 1."""
        return min(1, step / max(self.in_steps(self.warmup_steps), 1))

    def cooling(self, step: int) -> float:
        """Likewise the cooldown's."""
        share = self.cooldown_share
        return min(1, 0.05 + 0.95 * (1 - step / self.length_at(step)) / share) if share else 1

    def learning_rate(self, step: int) -> float:
        return self.lr * self.warmup(step) * self.cooling(step)
