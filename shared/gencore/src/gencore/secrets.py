"""Keeping the tokens in addresses and commands out of what people share."""

import re
from collections.abc import Callable, Mapping
from typing import Any

REMOTE = ("http://", "https://", "hf://", "pipe:")
WITHHELD = "(a command, withheld)"
"""Stands for a `pipe:` command, in any part of which a token may be."""
TOKEN_WITHHELD = " (token withheld)"
"""In a run's own files, follows a URL that has lost its login or its query."""

LOGIN = re.compile(r"(?<=://)([^/\s]*)@")
_QUERY = re.compile(r"(https?://[^?\s]*)\?(?:(?!::)\S)*", re.IGNORECASE)


def without_secrets(value: Any) -> Any:
    """A text, or nested settings, without commands and without each URL's login and query."""
    return _each_text(_shown, value)


def withheld(value: Any) -> Any:
    """The same for a run's own files: only addresses change, and they say that they have."""

    def marked(text: str) -> str:
        if not text.startswith(REMOTE) or (shown := _shown(text)) == text:
            return text
        return shown if shown == WITHHELD else shown + TOKEN_WITHHELD

    return _each_text(marked, value)


def _shown(text: str) -> str:
    if "pipe:" in text:
        return WITHHELD
    return _QUERY.sub(r"\1", LOGIN.sub("", text.removesuffix(TOKEN_WITHHELD)))


def _each_text(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _each_text(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_each_text(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def may_run_command(data: str) -> bool:
    """After `::`, braces can spell `pipe:` too."""
    return "pipe:" in data or ("://" in data and "::" in data)
