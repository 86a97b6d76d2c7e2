from gencore.processes.world import World

__all__ = ["World"]
