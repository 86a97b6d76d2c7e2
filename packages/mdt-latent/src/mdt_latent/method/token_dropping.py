"""Patches as tokens, and which of them a training step computes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from gencore import UserError
from mdt_latent.method.sizes import Route, rows_and_columns

Mode = Literal["masked", "routed"]


def padded(x: Tensor, patch_size: int) -> Tensor:
    """(B, C, H, W) with zeros below and to the right, up to whole patches."""
    below, right = -x.shape[2] % patch_size, -x.shape[3] % patch_size
    return F.pad(x, (0, right, 0, below)) if below or right else x


def to_patches(x: Tensor, patch_size: int) -> Tensor:
    """(B, C, H, W) to (B, L, p²C): row-major, and (row, column, channel) within a patch."""
    grid = padded(x, patch_size).unflatten(3, (-1, patch_size)).unflatten(2, (-1, patch_size))
    return grid.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)


def from_patches(patches: Tensor, patch_size: int, size: int | Sequence[int]) -> Tensor:
    (height, width), tokens = rows_and_columns(size), rows_and_columns(size, patch_size)
    grid = patches.unflatten(2, (patch_size, patch_size, -1)).unflatten(1, tokens)
    return grid.permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)[..., :height, :width]


def take(tokens: Tensor, keep: Tensor) -> Tensor:
    """(B, L, D) to (B, n, D)."""
    return tokens[_samples(keep), keep]


def put_back(tokens: Tensor, keep: Tensor, kept: Tensor) -> Tensor:
    """A copy of `tokens`, with `kept` in the places that `take` took them from."""
    return tokens.index_put((_samples(keep), keep), kept.to(tokens.dtype))


def _samples(keep: Tensor) -> Tensor:
    # Whole rows are indexed: on CUDA, a deterministic `scatter` sorts an index for each element.
    return torch.arange(len(keep), device=keep.device)[:, None]


def kept_count(length: int, ratio: float, mode: Mode) -> int:
    """The two papers round differently."""
    if mode not in ("masked", "routed") or not 0 <= ratio <= 1:
        raise UserError(f"Give a ratio from 0 to 1 and masked or routed, not {ratio} and {mode!r}.")
    return int(length * (1 - ratio)) if mode == "masked" else length - int(length * ratio)


def choose_tokens(scores: Tensor, ratio: float, mode: Mode) -> Tensor:
    """The indices (B, n) of the lowest `scores` (B, L), lowest first; `ratio` is left out."""
    return scores.argsort(dim=1)[:, : kept_count(scores.shape[1], ratio, mode)]


@dataclass(frozen=True)
class TokenDropping:
    """A training mode: masked if `mask_ratio` is above 0, routed with `routes`, else plain."""

    length: int
    mask_ratio: float = 0.0
    routes: Sequence[Route] = ()

    def __post_init__(self) -> None:
        ratios: list[tuple[float, Mode]] = [(self.mask_ratio, "masked")]
        ratios += [(route.selection_ratio, "routed") for route in self.routes]
        for ratio, mode in ratios:
            count = kept_count(self.length, ratio, mode)
            if ratio > 0 and count in (0, self.length):
                raise UserError(
                    f"A ratio of {ratio} keeps {count} of the {self.length} tokens. Choose one "
                    "that keeps some and drops some, a smaller patch, or --mask-ratio 0."
                )

    def draw(self, batch_size: int, device: torch.device) -> dict[str, Any]:
        """The model's `keep` or `route_keep`, drawn anew for each sample and route."""

        def choose(ratio: float, mode: Mode) -> Tensor:
            return choose_tokens(torch.rand(batch_size, self.length, device=device), ratio, mode)

        if self.routes:
            return {
                "route_keep": [choose(route.selection_ratio, "routed") for route in self.routes]
            }
        return {"keep": choose(self.mask_ratio, "masked")} if self.mask_ratio else {}

    def __str__(self) -> str:
        if self.routes:
            parts = (f"{ratio:g} past blocks {start} to {end}" for ratio, start, end in self.routes)
            return f"routed ({', '.join(parts)})"
        return f"masked ({self.mask_ratio:g})" if self.mask_ratio else "plain"
