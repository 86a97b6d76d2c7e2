"""Power-function averages, from which one of any width can be mixed after training.

Karras et al. 2024, "Analyzing and Improving the Training Dynamics of Diffusion Models". At time t
the weights of an earlier time τ count in proportion to τ^γ. The width of that profile is its
standard deviation divided by t.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from gencore.training.ema import EMA
from gencore.training.parallel import full_tensor

WIDTHS = (0.05, 0.10)

Profile = tuple[int, float]
"""An average's time, in updates, and its width."""


def exponent(width: float) -> float:
    """The γ for which width² = (γ + 1) / ((γ + 2)² (γ + 3))."""
    if not 0 < width < 12**-0.5:
        raise ValueError(f"no power-function average has the width {width}")
    inverse = width**-2
    return float(np.roots([1, 7, 16 - inverse, 12 - inverse]).real.max())


def mixing_weights(stored: Sequence[Profile], target: Profile) -> np.ndarray:
    """The least-squares fit of the target's profile by the stored ones, scaled to sum to 1."""
    times = np.array([time for time, _ in (*stored, target)], dtype=np.float64)
    powers = np.array([exponent(width) + 1 for _, width in (*stored, target)])
    # The integral of each product of two profiles; the ratios are at most 1, so none overflows.
    shorter = np.minimum.outer(times, times)
    shares = (shorter / times) ** powers
    overlaps = np.outer(powers, powers) / (np.add.outer(powers, powers) - 1) / shorter
    overlaps *= shares * shares.T
    weights = np.linalg.solve(overlaps[:-1, :-1], overlaps[:-1, -1])
    return weights / weights.sum()


class PowerEMA(EMA[nn.Module]):
    """Its window grows with the run, and the initial weights drop out at the first update."""

    def __init__(self, model: nn.Module, width: float) -> None:
        super().__init__(model, decay=1)  # `_decay_at` replaces it
        self._power = exponent(width) + 1

    def _decay_at(self, update: int) -> float:
        return (1 - 1 / update) ** self._power


class PostHocEMA:
    """The averages that `--post-hoc-ema` keeps. With no widths it holds and does nothing."""

    def __init__(self, model: nn.Module, widths: Sequence[float] = WIDTHS) -> None:
        self._averages = {str(width): PowerEMA(model, width) for width in widths}
        self._trained = {
            name
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if parameter.requires_grad
        }

    @property
    def updates(self) -> int:
        return min((average.updates for average in self._averages.values()), default=0)

    def update(self) -> None:
        """Call after each optimizer update that was applied."""
        for average in self._averages.values():
            average.update()

    def snapshot(self) -> dict[str, Tensor]:
        """Parameters as WIDTH/name and all else as copied/name, on the CPU. Call on every rank."""
        tensors = {}
        for width, state in self.state_dict().items():
            for name, value in state.items():
                if name in self._trained:
                    tensors[f"{width}/{name}"] = _halved(full_tensor(value))
                elif isinstance(value, Tensor):
                    tensors[f"copied/{name}"] = full_tensor(value).cpu()
        return tensors

    def state_dict(self) -> dict[str, Any]:
        return {width: average.state_dict() for width, average in self._averages.items()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for width, average in self._averages.items():
            average.load_state_dict(saved[width])


def _halved(tensor: Tensor) -> Tensor:
    half = tensor.half()
    return (half if half.isfinite().all() else tensor).cpu()
