"""Scenes that need no download, and an oracle that says whether a picture shows what was asked."""

from typing import TYPE_CHECKING

from gencore.lazy import export_lazily

if TYPE_CHECKING:
    from gencore.demo.oracle import judge, oracle_accuracy
    from gencore.demo.scenes import Scenes
    from gencore.demo.vocabulary import CAPTIONS, CLASSES

__all__ = ["CAPTIONS", "CLASSES", "Scenes", "judge", "oracle_accuracy"]

export_lazily(
    __name__,
    {
        "oracle": ["judge", "oracle_accuracy"],
        "scenes": ["Scenes"],
        "vocabulary": ["CAPTIONS", "CLASSES"],
    },
)
