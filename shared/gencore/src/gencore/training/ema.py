"""The exponential moving average of a model's weights."""

import copy
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from gencore.training.parallel import full_tensor, is_sharded, shard_like

M = TypeVar("M", bound=nn.Module)


class EMA(Generic[M]):
    """average ← decay · average + (1 − decay) · weights, for trainable parameters.

    Before update number `start`, counted from 1, the average equals the weights. With `warmup`
    the decay is at most (1 + n)/(10 + n) at the n-th averaged update, so that a short run's average
    forgets the initial weights. Buffers and frozen parameters are copied, never averaged.
    """

    def __init__(self, model: M, decay: float, *, start: int = 1, warmup: bool = False) -> None:
        self.updates = 0
        self._model, self._decay, self._start, self._warmup = model, decay, max(start, 1), warmup
        self._copy = copy.deepcopy(model).eval().requires_grad_(False)
        self._weights: dict[str, Tensor] = {}
        self._averages: dict[str, Tensor] = {}
        self._first_names: dict[str, str] = {}  # tied parameters have several names, one average

    @torch.no_grad()
    def update(self) -> None:
        """Call after each optimizer update that was applied."""
        self._pair()
        self.updates += 1
        averages, weights = list(self._averages.values()), list(self._weights.values())
        if self.updates >= self._start:
            decay = self._decay_at(self.updates - self._start + 1)
            torch._foreach_lerp_(averages, weights, 1 - decay)
        elif self.updates == self._start - 1:  # until now, readers were given the weights
            for average, weight in zip(averages, weights, strict=True):
                average.copy_(weight)  # FSDP's tensors have no foreach copy

    @torch.no_grad()
    def module(self) -> M:
        """The averaged model in eval mode, apart from the one in training. Call on every rank."""
        state = {name: full_tensor(tensor) for name, tensor in self._tensors().items()}
        self._copy.to(next(iter(state.values())).device).load_state_dict(state)
        return self._copy

    def state_dict(self) -> dict[str, Any]:
        return {**self._tensors(), "updates": self.updates}

    @torch.no_grad()
    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._pair()
        self.updates = saved["updates"]
        for name, average in self._averages.items():
            average.copy_(shard_like(saved[name], average))

    def _decay_at(self, update: int) -> float:
        return min(self._decay, (1 + update) / (10 + update)) if self._warmup else self._decay

    def _tensors(self) -> dict[str, Tensor]:
        self._pair()
        state = self._model.state_dict()
        if self.updates >= self._start:
            state |= {name: self._averages[first] for name, first in self._first_names.items()}
        return state

    def _pair(self) -> None:
        """Done on first use, since FSDP replaces the parameters after the copy is made."""
        if self._weights:
            return
        copies = dict(self._copy.named_parameters())
        firsts: dict[int, str] = {}
        # Unlike named_parameters, this makes FSDP put back its shards after a forward pass.
        for name, weight in self._model.state_dict(keep_vars=True).items():
            if isinstance(weight, nn.Parameter) and weight.requires_grad:
                self._first_names[name] = firsts.setdefault(id(weight), name)
                if self._first_names[name] == name:
                    self._weights[name] = weight
                    self._averages[name] = shard_like(copies[name].detach(), weight)
        if any(map(is_sharded, self._weights.values())):
            self._averages = {name: shard.clone() for name, shard in self._averages.items()}
            self._copy.cpu()
