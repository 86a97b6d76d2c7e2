"""What may stand in a file that people pass on: no token, local path, host or account."""

import os
import re
from collections.abc import Mapping
from typing import Any

from gencore.secrets import without_secrets

__all__ = ["shareable"]

_OF_THIS_PLACE = ("run_dir", "wandb_entity", "master_address")
# From a URL's scheme, or from the start of a rooted path, to the last slash.
_PLACE = re.compile(r"(?:\w+://[^/\s]*/?|(?<![^\s'\"`=:,(/])(?:~\w*|\.+)?/(?=\S))(?:.*/)?")


def shareable(value: Any) -> Any:
    """A text, or nested settings, with only the last part of each path and address."""
    if isinstance(value, Mapping):
        return {key: shareable(item) for key, item in value.items() if key not in _OF_THIS_PLACE}
    if isinstance(value, list | tuple):
        return list(map(shareable, value))
    value = without_secrets(value)
    if not isinstance(value, str) or value.startswith("hf:"):
        return value
    # Only the disk tells a relative path from the name of a model on the Hub.
    is_local = "/" in value and os.path.exists(value)
    return _PLACE.sub(".../", os.path.abspath(value) if is_local else value.rstrip("/"))
