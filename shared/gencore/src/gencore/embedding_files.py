"""x.json beside x.npy: which encoder's image embeddings a prior made, for whoever draws them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gencore.errors import UserError
from gencore.files import write_text

__all__ = ["is_record", "read_record", "read_rows", "write_record"]

_FORMAT_KEY, FORMAT = "gencore_embeddings_format", 1


def read_rows(path: Path) -> np.ndarray:
    """The embeddings in a .npy file, as float32 rows."""
    try:
        return np.atleast_2d(np.load(path)).astype(np.float32)
    except (ValueError, TypeError, EOFError):
        raise UserError(f"{path} must be a .npy file of numbers.") from None


def write_record(array: Path, record: Mapping[str, Any]) -> None:
    text = json.dumps({_FORMAT_KEY: FORMAT, **record}, indent=1)
    write_text(array.with_suffix(".json"), text + "\n")


def read_record(array: Path) -> dict[str, Any] | None:
    """None if the array has none beside it."""
    path = array.with_suffix(".json")
    if not is_record(path):
        return None
    record = json.loads(path.read_bytes())
    if record[_FORMAT_KEY] != FORMAT:
        raise UserError(f"{path} has format {record[_FORMAT_KEY]}. Upgrade to read it.")
    return record


def is_record(path: Path) -> bool:
    try:
        return _FORMAT_KEY in json.loads(path.read_bytes()).keys()  # noqa: SIM118
    except (OSError, ValueError, AttributeError):
        return False
