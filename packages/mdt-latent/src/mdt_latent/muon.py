"""Muon (Jordan et al., 2024), with which the small presets learn several times faster."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from gencore.training.parallel import shard_like, whole

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_ITERATIONS = 3  # the paper has 5; at these widths the other two cost more than they give
# Both as multiples of the learning rate. The condition's layers stay at 1: their inputs hardly
# vary, so AdamW's steps all pull one way, and larger ones drown the class.
_MATRIX_STEP = 4.0  # root mean square of an update
_VECTOR_RATE = 20.0  # for biases and embeddings


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum for the matrices that act on tokens, and AdamW for the rest.

    torch's own Muon takes matrices only, and works in bfloat16, which most CPUs emulate slowly.
    """

    def __init__(self, model: nn.Module, **settings: Any) -> None:
        matrices, vectors, conditioning = [], [], []
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                continue
            if not name.endswith("weight") or name.startswith("y_embedder"):
                vectors.append(parameter)
            elif "adaLN" in name or name.startswith("t_embedder"):
                conditioning.append(parameter)
            else:
                matrices.append(parameter)
        groups = [{"params": group} for group in (matrices, vectors, conditioning)]
        super().__init__(groups, foreach=True, **settings)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        matrices, vectors, _ = self.param_groups
        self._step_matrices(matrices)
        vectors["lr"] = _VECTOR_RATE * matrices["lr"]
        super().step()

    def _step_matrices(self, group: dict[str, Any]) -> None:
        beta, rate = group["betas"][0], _MATRIX_STEP * group["lr"]
        by_shape = defaultdict(list)
        for matrix in group["params"]:
            if not (state := self.state[matrix]):
                state["step"] = torch.zeros(())  # AdamW's loader expects one
                state["momentum"] = torch.zeros_like(matrix)
            nesterov = matrix.grad.lerp(state["momentum"].lerp_(matrix.grad, 1 - beta), beta)
            by_shape[matrix.shape].append((matrix, whole(nesterov).flatten(1)))
            matrix.grad = None  # so AdamW passes over it
        for pairs in by_shape.values():
            updates = orthogonalise(torch.stack([direction for _, direction in pairs]))
            for (matrix, _), update in zip(pairs, updates, strict=True):
                matrix.mul_(1 - rate * group["weight_decay"])
                own = shard_like(update.reshape(matrix.shape), matrix)
                matrix.sub_(own, alpha=rate * max(update.shape) ** 0.5)


def orthogonalise(matrices: Tensor) -> Tensor:
    """(N, rows, columns) with the same singular vectors, and the large singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
