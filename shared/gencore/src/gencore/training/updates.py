"""One optimizer update: accumulation, loss scaling, clipping, and the guard against NaN."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gencore.console import warn
from gencore.errors import RunError
from gencore.migrations.records import upgraded_moments
from gencore.processes import World, gaudi
from gencore.settings import TrainingConfig
from gencore.training.parallel import full_tensor, gradient_sync, shard_like

T = TypeVar("T")

# Enough halvings to take the loss scale from its start, 2^16, to well below 1.
_FP16_SKIPS = 32


class Updater:
    """Drives one optimizer over the `net` that `distribute` returned, and holds its state.

    A non-finite loss or gradient on any rank never reaches the weights. It ends the run, unless
    `skip_nonfinite` or fp16's loss scaling allows skipping the update.
    """

    def __init__(
        self,
        net: nn.Module,
        optimizer: Optimizer,
        world: World,
        *,
        max_grad_norm: float | None = None,
        skip_nonfinite: int = 0,
    ) -> None:
        self.optimizer = optimizer
        self.applied = 0
        """Updates that reached the weights; schedules that must ignore skipped ones count these."""
        self.grad_norm = torch.zeros((), device=world.device)
        """The last update's gradient norm before clipping; 0 if it was skipped."""
        self._net, self._world, self._max_grad_norm = net, world, max_grad_norm
        self._parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self._scaler = torch.amp.GradScaler(world.kind, enabled=world.precision == "fp16")
        self._allowed_skips = max(skip_nonfinite, _FP16_SKIPS * self._scaler.is_enabled())
        self._micro_batches = 1
        self._skipped = self._skipped_in_a_row = 0
        self._spoiled = torch.zeros((), dtype=torch.bool, device=world.device)

    @classmethod
    def configured(
        cls, net: nn.Module, optimizer: Optimizer, world: World, config: TrainingConfig
    ) -> Self:
        """With the clipping and skipping of `--max-grad-norm` and `--skip-nonfinite`."""
        limit, skips = config.max_grad_norm, config.skip_nonfinite
        return cls(net, optimizer, world, max_grad_norm=limit, skip_nonfinite=skips)

    def accumulate(self, micro_batches: Sequence[T]) -> Iterator[T]:
        """Yield a step's micro-batches. Ranks exchange gradients during the last one only."""
        self._micro_batches = len(micro_batches)
        for number, batch in enumerate(micro_batches, start=1):
            with gradient_sync(self._net, number == len(micro_batches)):
                yield batch

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of one micro-batch's mean loss."""
        # 0 · loss is NaN if the loss is not finite, so the gradients tell every rank about it.
        weight = 0 * loss.detach() + 1 / self._micro_batches
        self._scaler.scale(loss * weight).backward()
        self._mark_step()

    def step(self, **hyperparameters: Any) -> bool:
        """Update the weights, first setting any of `lr=`, `betas=`. False if it was skipped."""
        for group in self.optimizer.param_groups:
            group.update(hyperparameters)
        self._scaler.unscale_(self.optimizer)
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        norm = full_tensor(nn.utils.get_total_norm(gradients))
        limit = self._max_grad_norm
        # A CPU can look at the norm for free, and spare a pass that would multiply by 1.
        if limit is not None and (self._world.kind != "cpu" or norm + 1e-6 > limit):
            nn.utils.clip_grads_with_norm_(self._parameters, limit, norm)

        # Where the only answer to NaN is to stop, an accelerator need not wait for the verdict.
        if self._world.kind != "cpu" and not self._allowed_skips:
            self._mask_update(gradients, norm)
            applies = True
        else:
            applies = self._judge(bool(norm.isfinite()))
        if applies:
            self.optimizer.step()
            self.applied += 1
        self.grad_norm = norm if applies else torch.zeros_like(norm)
        self._mark_step()
        self._scaler.update()
        self.optimizer.zero_grad()
        return applies

    def counts(self) -> dict[str, int]:
        """For the log. Raises if an update since the last call was not finite."""
        self._require_finite()
        return {"skipped_updates": self._skipped} if self._skipped else {}

    def take_flops(self) -> int:
        """The arithmetic of the training passes since the last call; 0 if it is not counted."""
        meter = getattr(self._net, "flop_meter", None)
        return meter.take() if meter else 0

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's state as it is, without its settings: those come from the config."""
        self._require_finite()
        state = self.optimizer.state_dict()["state"]
        if gaudi.counts_steps_by_group(self.optimizer):  # saved as torch has it: either can resume
            step = float(self.optimizer.param_groups[0].get("step", 0))
            state = {index: {**state[index], "step": torch.tensor(step)} for index in state}
        return {
            "state": {str(index): entries for index, entries in state.items()},
            "scaler": self._scaler.state_dict(),
            "applied": self.applied,
            "skipped": self._skipped,
            "skipped_in_a_row": self._skipped_in_a_row,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        state = {
            int(index): {
                name: shard_like(value, self._parameters[int(index)])
                if isinstance(value, Tensor)
                else value
                for name, value in upgraded_moments(entries).items()
            }
            for index, entries in saved["state"].items()
        }
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state})
        if gaudi.counts_steps_by_group(self.optimizer):
            steps = (int(entries["step"]) for entries in state.values())
            self.optimizer.param_groups[0]["step"] = max(steps, default=0)
        if saved["scaler"]:
            self._scaler.load_state_dict(saved["scaler"])
        self.applied, self._skipped = saved["applied"], saved["skipped"]
        self._skipped_in_a_row = saved["skipped_in_a_row"]

    def adopt(
        self, model: nn.Module, states: Mapping[str, Mapping[str, Any]], applied: int
    ) -> None:
        """Go on from another program's optimizer, whose `states` are by parameter name."""
        names = {parameter: name for name, parameter in model.named_parameters()}
        state = {
            # Cloned, since a file may be mapped into memory and its tensors share a storage.
            index: {k: v.clone() if isinstance(v, Tensor) else v for k, v in entries.items()}
            for index, parameter in enumerate(self._parameters)
            if (entries := states.get(names[parameter]))
        }
        self.load_state_dict({**self.state_dict(), "state": state, "applied": applied})

    def _judge(self, is_finite: bool) -> bool:
        if is_finite:
            self._skipped_in_a_row = 0
            return True
        self._skipped += 1
        self._skipped_in_a_row += 1
        if self._skipped_in_a_row > self._allowed_skips:
            raise self._divergence("at")
        if not self._scaler.is_enabled():  # with fp16, overflow is how the scale is found
            warn(f"skipped update {self.applied + self._skipped}: it is not finite.")
        return False

    def _mask_update(self, gradients: Sequence[Tensor], norm: Tensor) -> None:
        self._spoiled = self._spoiled | ~norm.isfinite()
        if self.optimizer.defaults.get("fused"):
            self.optimizer.found_inf = self._spoiled.float()  # type: ignore[attr-defined]
        else:
            for gradient in gradients:
                gradient.nan_to_num_(0.0, 0.0, 0.0)

    def _require_finite(self) -> None:
        if self._spoiled:
            raise self._divergence("at or shortly before")

    def _divergence(self, when: str) -> RunError:
        return RunError(
            f"The loss or its gradient is not finite {when} update {self.applied + self._skipped}. "
            "No checkpoint was touched. Go on from the last one with a lower learning rate or "
            "--precision fp32, or pass over such batches with --skip-nonfinite N."
        )

    def _mark_step(self) -> None:
        if self._world.kind == "hpu":
            gaudi.mark_step()


def require_an_update(parts: Iterable[object]) -> None:
    """A run that skipped every update has trained nothing, and must not pass for done."""
    updaters = [part for part in parts if isinstance(part, Updater)]
    if updaters and updaters[0].counts() and not any(updater.applied for updater in updaters):
        raise RunError(
            "Every update was skipped as not finite, so nothing was trained. fp16 needs some steps "
            "to find its loss scale: raise --max-steps, or use --precision bf16 or fp32."
        )
