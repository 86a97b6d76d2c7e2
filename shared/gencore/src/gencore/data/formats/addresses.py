"""Showing the address of remote shards without the token that it may hold."""

import re

from gencore.secrets import WITHHELD, without_secrets

_TAR_NAME = re.compile(r"(?<![^/\s'\"])[\w.,{}-]+\.(?:tar(?:\.[a-z2]+)?|tgz)\b")
_BETWEEN_WORDS = re.compile(r"[\s'\"=&?:;@/|]+")
_VALUE = re.compile(r"(?:[=:]|(?:bearer|token|password|key) )['\"]?([^\s'\"=&?:;@/|]+)", re.I)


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
