"""This process among the others: its rank, its device, and the few things they agree on."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist

from gencore.errors import RunError, UserError

T = TypeVar("T")

_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_MOST_WORKERS = 16


class Abandoned(BaseException):
    """Ends an `abandonable` block on every rank."""


@dataclass
class World:
    """`World()` is one process on the CPU; `open_world` makes the one that the settings ask for."""

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    kind: str = "cpu"
    """cpu, cuda, mps or hpu."""
    precision: str = "fp32"
    control: dist.ProcessGroup | None = None
    """A CPU group without a practical timeout: waiting on it neither syncs a device nor expires."""
    fused_adamw: bool = False
    """Whether optimizers are to be Gaudi's FusedAdamW."""
    peak_flops: float | None = None
    """The most arithmetic that the device does in a second at this precision, where known."""
    cores: int = 1
    """This rank's share of the processor's cores; the least of any rank."""
    _is_abandonable: bool = field(default=False, init=False, repr=False, compare=False)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def alone(self) -> "World":
        """This rank by itself, for work that the others do not join."""
        return replace(self, rank=0, size=1, control=None)

    def workers(self, asked: int | None) -> int:
        """How many processes load data. On a CPU, training needs the cores itself."""
        spare = 0 if self.kind == "cpu" else min(self.cores - 1, _MOST_WORKERS)
        return spare if asked is None else asked

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return _AUTOCAST_TYPES.get(self.precision)

    def autocast(self) -> torch.autocast:
        dtype = self.autocast_dtype
        return torch.autocast(self.kind, dtype=dtype, enabled=dtype is not None)

    def seed(self, *numbers: int) -> None:
        """Seed torch's generators from these numbers alone, such as (seed, step, rank)."""
        # The count comes first, since SeedSequence takes trailing zeros for padding.
        sequence = np.random.SeedSequence([len(numbers), *numbers])
        value = int(sequence.generate_state(1, np.uint64)[0])
        if self.kind == "cpu":
            torch.default_generator.manual_seed(value)  # far cheaper than asking every backend
        else:
            torch.manual_seed(value)  # Gaudi's plugin wraps this one to seed the card too

    @contextmanager
    def abandonable(self) -> Iterator[None]:
        """A block that any rank may end for all by raising `Abandoned`.

        In it, each collective begins with a roll call. A rank that leaves answers one last roll
        call, which the others meet at their next collective or at the block's end.
        """
        self._is_abandonable = True
        try:
            yield
            self._roll_call()
        except Abandoned:
            with suppress(Abandoned):
                self._roll_call(leaving=True)
        finally:
            self._is_abandonable = False

    def _roll_call(self, *, leaving: bool = False) -> None:
        if self._is_abandonable and self.size > 1:
            dist.all_reduce(left := torch.tensor(int(leaving)), group=self.control)
            if left:
                self._is_abandonable = False  # all ranks know now
                raise Abandoned

    def barrier(self) -> None:
        self._roll_call()
        if self.size > 1:
            dist.barrier(self.control)

    def any(self, flag: bool) -> bool:
        """Whether any rank raised its flag. Hosts wait for each other, and not for a device.

        It runs in every step, so it takes log₂(size) hops. gloo's all-reduce takes 2 · size.
        """
        if self.size == 1:
            return flag
        self._roll_call()
        known, heard = torch.tensor([int(flag)]), torch.tensor([0])
        for distance in (2**power for power in range((self.size - 1).bit_length())):
            sending = dist.isend(known, (self.rank + distance) % self.size, self.control)
            dist.recv(heard, (self.rank - distance) % self.size, self.control)
            cast(dist.Work, sending).wait()
            known |= heard
        return bool(known.numpy()[0])

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over ranks, on the CPU. For logs and scores, not for the training step."""
        total = tensor.detach().to("cpu", copy=True).contiguous()
        self._roll_call()
        if self.size > 1:
            dist.all_reduce(total, group=self.control)
        return total

    def concatenate(self, rows: torch.Tensor) -> torch.Tensor:
        """Every rank's rows in rank order, on the CPU. Row counts may differ."""
        rows = rows.detach().cpu()
        if self.size == 1:
            return rows
        counts = self.sum(torch.eye(self.size, dtype=torch.int64)[self.rank] * len(rows)).tolist()
        padded = rows.new_zeros(max(counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded, group=self.control)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order. Values travel as JSON."""
        if self.size == 1:
            return [value]
        line = np.frombuffer(json.dumps(value).encode() + b"\n", dtype=np.uint8)
        lines = self.concatenate(torch.from_numpy(line.copy())).numpy().tobytes()
        return [json.loads(line) for line in lines.splitlines()]

    def on_main(self, work: Callable[[], T]) -> T:
        """Do `work` on the main rank. All ranks get its JSON result, or raise its error."""
        if self.size == 1:
            return work()
        outcome: dict[str, Any] = {}
        if self.is_main:
            try:
                outcome = {"result": work()}
            except (UserError, RunError) as error:
                outcome = {"error": str(error), "status": error.status}
        outcome = self.gather(outcome)[0]
        if "error" in outcome:
            kind = UserError if outcome["status"] == UserError.status else RunError
            raise kind(outcome["error"])
        return outcome["result"]
