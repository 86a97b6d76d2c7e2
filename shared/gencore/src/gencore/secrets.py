"""Keeping tokens out of a run's files, and paths, hosts and accounts out of what people share."""

import os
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
_TAR_NAME = re.compile(r"(?<![^/\s'\"])[\w.,{}-]+\.(?:tar(?:\.[a-z2]+)?|tgz)\b")
_BETWEEN_WORDS = re.compile(r"[\s'\"=&?:;@/|]+")
_VALUE = re.compile(r"(?:[=:]|(?:bearer|token|password|key) )['\"]?([^\s'\"=&?:;@/|]+)", re.I)
__all__ = ["shareable"]

_OF_THIS_PLACE = ("run_dir", "wandb_entity", "master_address")
# From a URL's scheme, or from the start of a rooted path, to the last slash.
_PLACE = re.compile(r"(?:\w+://[^/\s]*/?|(?<![^\s'\"`=:,(/])(?:~\w*|\.+)?/(?=\S))(?:.*/)?")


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


def shard_file_name(address: str) -> str:
    """000.tar or {000..099}.tar, from a URL or a command; empty if it names no tar."""
    names = _TAR_NAME.findall(re.sub(r"\?\S*", "", address))
    return names[-1] if names else ""


def shown_address(address: str) -> str:
    """An address for messages and records. Of a command, only its shard's name is shown."""
    shown = without_secrets(address)
    return f"{shown} {shard_file_name(address)}".strip() if shown == WITHHELD else shown


def without_secrets_of(address: str, message: str) -> str:
    """A failing command or library may repeat its address. Words that may be secret are masked."""
    hidden = {*_BETWEEN_WORDS.split(address)} - {*_BETWEEN_WORDS.split(shown_address(address))}
    values = _VALUE.findall(address.removeprefix("pipe:"))
    for word in hidden:
        is_plain = word.isalpha() and len(word) < 12 and word not in values  # such as cat or curl
        if len(word) > 2 and not is_plain:
            message = re.sub(rf"(?<!\w){re.escape(word)}(?!\w)", "***", message)
    return message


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
