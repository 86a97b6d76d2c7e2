"""Data as people have it: sources of samples, image transforms, batches and caches."""

from typing import TYPE_CHECKING

from gencore.lazy import export_lazily

if TYPE_CHECKING:
    from gencore.data.batches import Batches
    from gencore.data.cache import Cache, is_cache, write_cache
    from gencore.data.columns import NpyColumn
    from gencore.data.images import ImageTransform, decode_image, square_image
    from gencore.data.opening import open_source
    from gencore.data.options import DataOptions
    from gencore.data.parts import Layout, write_parts
    from gencore.data.scan import scan
    from gencore.data.source import (
        BadSample,
        BrokenShard,
        Filter,
        IndexedSource,
        Sample,
        Source,
        StreamSource,
        Transform,
    )

__all__ = [
    "BadSample",
    "Batches",
    "BrokenShard",
    "Cache",
    "DataOptions",
    "Filter",
    "ImageTransform",
    "IndexedSource",
    "Layout",
    "NpyColumn",
    "Sample",
    "Source",
    "StreamSource",
    "Transform",
    "decode_image",
    "is_cache",
    "open_source",
    "scan",
    "square_image",
    "write_cache",
    "write_parts",
]

export_lazily(
    __name__,
    {
        "batches": ["Batches"],
        "cache": ["Cache", "is_cache", "write_cache"],
        "columns": ["NpyColumn"],
        "images": ["ImageTransform", "decode_image", "square_image"],
        "opening": ["open_source"],
        "options": ["DataOptions"],
        "parts": ["Layout", "write_parts"],
        "scan": ["scan"],
        "source": [
            "BadSample",
            "BrokenShard",
            "Filter",
            "IndexedSource",
            "Sample",
            "Source",
            "StreamSource",
            "Transform",
        ],
    },
)
