from gencore.settings.data_options import DataOptions

__all__ = ["DataOptions"]
