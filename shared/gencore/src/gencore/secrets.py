"""Keeping the tokens in addresses and commands out of what people share."""

import re
from collections.abc import Mapping
from typing import Any

WITHHELD = "(a command, withheld)"
"""Stands for a `pipe:` command, in any part of which a token may be."""

_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(https?://[^?\s]*)\?(?:(?!::)\S)*", re.IGNORECASE)


def without_secrets(value: Any) -> Any:
    """A text, or nested settings, without commands and without each URL's login and query."""
    if isinstance(value, Mapping):
        return {key: without_secrets(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(without_secrets, value))
    if not isinstance(value, str):
        return value
    return WITHHELD if "pipe:" in value else _QUERY.sub(r"\1", _LOGIN.sub("", value))


def may_run_command(data: str) -> bool:
    """After `::`, braces can spell `pipe:` too."""
    return "pipe:" in data or ("://" in data and "::" in data)
