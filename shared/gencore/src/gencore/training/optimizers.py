"""The optimizers that a `TrainingConfig` describes, among them Muon (Jordan et al., 2024)."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from gencore.processes import World, gaudi
from gencore.settings import TrainingConfig
from gencore.training.parallel import full_tensor, is_sharded, shard_like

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


def make_optimizer(
    model: nn.Module,
    config: TrainingConfig,
    world: World,
    *,
    is_hidden: Callable[[str, Tensor], bool] = lambda _name, weight: weight.ndim > 1,
    groups: list[dict[str, Any]] | None = None,
    **muon: Any,
) -> Optimizer:
    """Call it after `distribute`. The keywords concern Muon alone.

    It orthogonalises the weights for whose name and tensor `is_hidden` holds. `groups` may give
    parameters an `lr_scale`, and the rest are `Muon`'s own keywords.
    """
    named = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    shared: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay}
    adam: dict[str, Any] = {"betas": config.betas, "eps": config.eps}
    if config.optimizer == "muon":
        hidden = [weight for name, weight in named.items() if is_hidden(name, weight)]
        return Muon(groups or named.values(), hidden, **shared, **adam, **muon)
    kinds: dict[str, tuple[type[Optimizer], dict[str, Any]]] = {
        "adamw": (torch.optim.AdamW, adam),
        "adam": (torch.optim.Adam, adam | {"amsgrad": config.amsgrad}),
        "rmsprop": (torch.optim.RMSprop, {"eps": config.eps}),
        "sgd": (torch.optim.SGD, {"momentum": config.betas[0]}),
    }
    kind, own = kinds[config.optimizer]
    return fast_optimizer(kind, named.values(), world, **shared, **own)


def fast_optimizer(
    kind: type[Optimizer], parameters: Iterable[Tensor], world: World, **settings: Any
) -> Optimizer:
    """A torch optimizer over the trainable parameters, fused where torch has a kernel for it."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    is_whole_sgd = kind is torch.optim.SGD and not any(map(is_sharded, trainable))
    if (kind in (torch.optim.Adam, torch.optim.AdamW) or is_whole_sgd) and world.kind != "hpu":
        settings.setdefault("fused", True)
    optimizer = kind(trainable, **settings)
    return gaudi.fused_adamw(optimizer, trainable) if world.fused_adamw else optimizer
