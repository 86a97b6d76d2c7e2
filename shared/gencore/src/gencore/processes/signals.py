"""Stop signals: noted when they arrive, acted on when the step is over."""

import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Self

from torch import nn

from gencore.command import handling_stop_signals
from gencore.processes.world import Abandoned, World


class StopSignal:
    """Within its block, SIGTERM, SIGUSR1 and Ctrl-C only set a flag. A later Ctrl-C interrupts."""

    def __init__(self, world: World | None = None) -> None:
        self._world = world or World()
        self.watched: list[nn.Module] = []
        """The networks that `cutting_short` interrupts. A run adds its parts and their EMAs."""
        self._received_at: float | None = None
        self._handling = handling_stop_signals(self._note)

    def received(self) -> bool:
        """Whether this rank got a signal. Ranks agree with `world.any(stop.received())`."""
        return self._received_at is not None

    @contextmanager
    def cutting_short(self) -> Iterator[None]:
        """For previews and scores, which can outlast a scheduler's grace. Enter it on every rank.

        After a signal, the block ends at the next call into a `watched` network, so between solver
        steps or batches. The other ranks leave it at their next collective.
        """

        def check(*_: object) -> None:
            if self.received():
                raise Abandoned

        with ExitStack() as hooks, self._world.abandonable():
            for module in (module for network in self.watched for module in network.modules()):
                hooks.enter_context(module.register_forward_pre_hook(check))
            yield

    def _note(self, number: int, _frame: FrameType | None) -> None:
        if self._received_at is None:
            self._received_at = time.monotonic()
        # One key press can arrive twice: from the terminal, and forwarded by a launcher.
        elif number == signal.SIGINT and time.monotonic() - self._received_at > 1:
            raise KeyboardInterrupt

    def __enter__(self) -> Self:
        self._handling.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._handling.__exit__(None, None, None)
