"""Ranks, devices and stop signals."""

from typing import TYPE_CHECKING

from gencore.lazy import export_lazily

if TYPE_CHECKING:
    from gencore.processes.launch import on_every_rank
    from gencore.processes.signals import StopSignal
    from gencore.processes.startup import open_world
    from gencore.processes.world import World

__all__ = ["StopSignal", "World", "on_every_rank", "open_world"]

export_lazily(
    __name__,
    {
        "launch": ["on_every_rank"],
        "signals": ["StopSignal"],
        "startup": ["open_world"],
        "world": ["World"],
    },
)
