"""The base of each package's `Pipeline`: a trained network, with what it needs to generate."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from gencore.data.rendering import Rendering
from gencore.runs.models.saved_model import SavedModel

N = TypeVar("N", bound=nn.Module)
S = TypeVar("S", bound=Sequence[Any] | torch.Tensor)


class BasePipeline(nn.Module, Generic[N]):
    """Calling it calls `network`, whose attributes and state dict it offers as its own.

    `saved` is the record that it was loaded from, and is empty for a network in training.
    """

    def __init__(self, network: N, saved: SavedModel | None = None) -> None:
        super().__init__()
        self.network, self.training = network, network.training
        self.saved = saved or SavedModel("", {}, {})

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @property
    def rendering(self) -> Rendering:
        """How its training pictures were read, with the `levels` that 0 and 255 stand for."""
        return self.saved.rendering

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self.network(*inputs, **options)

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        return self.network.state_dict(*arguments, **options)

    def load_state_dict(self, *arguments: Any, **options: Any) -> Any:
        return self.network.load_state_dict(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("network"), name)


def in_batches(items: S, size: int) -> list[S]:
    return [items[start : start + size] for start in range(0, len(items), size)]  # type: ignore[misc]
