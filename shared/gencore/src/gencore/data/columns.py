from gencore.data.cache.columns import NpyColumn

__all__ = ["NpyColumn"]
