"""The learning-rate schedules of `transformers.get_scheduler`, as functions of the step."""

import math
from typing import Literal, get_args

from gencore import UserError

Schedule = Literal[
    "linear",
    "cosine",
    "cosine_with_restarts",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
]


def lr_factor(
    name: str, step: int, warmup_steps: int, total_steps: int, base_lr: float = 1e-4
) -> float:
    """The factor on the learning rate for update number `step`, counted from 0."""
    if name not in get_args(Schedule):
        raise UserError(f"There is no schedule {name!r}. Use {', '.join(get_args(Schedule))}.")
    if name != "constant" and step < warmup_steps:
        return step / warmup_steps
    progress = min(1.0, (step - warmup_steps) / max(1, total_steps - warmup_steps))
    if name == "linear":
        return 1 - progress
    if name.startswith("cosine"):  # with its one cycle, the second kind never restarts
        return (1 + math.cos(math.pi * progress)) / 2
    if name == "polynomial":
        return 1 - progress * (1 - 1e-7 / max(base_lr, 1e-7))
    if name == "inverse_sqrt":
        return math.sqrt(warmup_steps / step if warmup_steps else 1e4 / (step + 1e4))
    return 1.0
