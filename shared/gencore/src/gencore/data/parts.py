from gencore.data.cache.writer import Layout, write_parts

__all__ = ["Layout", "write_parts"]
