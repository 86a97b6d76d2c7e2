"""Muon (Jordan et al., 2024), with which small networks learn several times faster."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gencore.training.parallel import full_tensor, shard_like

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum for those `parameters` that are in `matrices`, AdamW for the rest.

    A kernel counts as a matrix with a row for each output. Its update has a root mean square of
    about `size` · lr; 0.2 is typical of AdamW. A group's `lr_scale` multiplies its rate.
    torch's own Muon takes no kernels, and works in bfloat16, which most CPUs emulate slowly.
    """

    def __init__(
        self,
        parameters: ParamsT,
        matrices: Iterable[Tensor],
        *,
        size: float = 0.2,
        iterations: int = 5,
        **settings: Any,
    ) -> None:
        self._matrices, self._size, self._iterations = set(matrices), size, iterations
        # On an accelerator, `Updater` would trust a fused optimizer to skip a non-finite update.
        on_cpu = all(matrix.device.type == "cpu" for matrix in self._matrices)
        super().__init__(parameters, fused=(on_cpu and bool(self._matrices)) or None, **settings)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        rates = [group["lr"] for group in self.param_groups]
        for group in self.param_groups:
            group["lr"] *= group.get("lr_scale", 1)
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter in self._matrices and parameter.grad is not None:
                    by_shape[parameter.shape].append(parameter)
            for matrices in by_shape.values():
                self._step_alike(matrices, group)
        super().step()
        for group, rate in zip(self.param_groups, rates, strict=True):
            group["lr"] = rate

    def _step_alike(self, matrices: list[Tensor], group: dict[str, Any]) -> None:
        directions = [full_tensor(self._nesterov(matrix, group["betas"][0])) for matrix in matrices]
        updates = orthogonalise(torch.stack(directions).flatten(2), self._iterations)
        rate = group["lr"] * self._size * max(updates.shape[1:]) ** 0.5
        for matrix, update in zip(matrices, updates, strict=True):
            if group["weight_decay"]:
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.sub_(shard_like(update.reshape(matrix.shape), matrix), alpha=rate)

    def _nesterov(self, matrix: Any, beta: float) -> Tensor:
        gradient, matrix.grad = matrix.grad, None  # so AdamW passes over it
        if not (state := self.state[matrix]):  # AdamW's loader expects a step
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(matrix))
        return gradient.lerp(state["exp_avg"].lerp_(gradient, 1 - beta), beta)


def orthogonalise(matrices: Tensor, iterations: int) -> Tensor:
    """(N, rows, columns) with the same singular vectors, and the large singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, iterations).mT
    a, b, c = _NEWTON_SCHULZ
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(iterations):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
