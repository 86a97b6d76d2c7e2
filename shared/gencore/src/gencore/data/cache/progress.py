"""The main rank's progress through its share of the work: a bar, or lines in a log file."""

import time

from tqdm import tqdm

from gencore.console import say
from gencore.processes.world import World

_SECONDS_BETWEEN_LINES = 30


class Progress:
    def __init__(self, total: int, unit: str, world: World) -> None:
        self._title = "Preparing" if world.size == 1 else f"Preparing (rank 0 of {world.size})"
        self._total, self._unit, self._done = total, f" {unit}", 0
        self._started = self._last_line = time.monotonic()
        hidden = None if world.is_main else True  # None hides it where there is no terminal
        self._bar = tqdm(total=total, desc=self._title, unit=self._unit, disable=hidden)

    def add(self, count: int) -> None:
        self._done += count
        self._bar.update(count)
        now = time.monotonic()
        if self._bar.disable and now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line, elapsed = now, now - self._started
            line = tqdm.format_meter(
                self._done, self._total, elapsed, ncols=0, prefix=self._title, unit=self._unit
            )
            say(line)

    def close(self) -> None:
        self._bar.close()
