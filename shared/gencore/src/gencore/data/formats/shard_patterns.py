"""Expanding brace patterns and globs into the shards that they name."""

import glob
import os
import re
from pathlib import Path

from braceexpand import braceexpand

from gencore.data.formats.file_lists import is_hidden
from gencore.data.inventory import Inventory
from gencore.errors import UserError
from gencore.secrets import shown_address

MAX_SHARDS = 2_000_000
_MAX_BRACES = 64
_RANGE = re.compile(r"(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?")


def expand_braces(pattern: str) -> list[str]:
    """Expand as bash does; `::` joins several patterns, as in webdataset."""
    parts = re.split(r"::(?![^\[]*\])", pattern)  # Not inside an IPv6 address.
    if pattern.count("{") > _MAX_BRACES or sum(map(_count, parts)) > MAX_SHARDS:
        raise UserError(
            f"{shown_address(pattern)} is past the limit of {MAX_SHARDS:,} shards or "
            f"{_MAX_BRACES} pairs of braces. Check its ranges, or give fewer shards."
        )
    try:
        return [name for part in parts for name in braceexpand(part, escape=False)]
    except ValueError:
        raise UserError(
            f"{shown_address(pattern)} does not exist, and its braces do not pair up. "
            "A pattern looks like 'shards/{00000..00099}.tar'."
        ) from None


def _count(pattern: str) -> int:
    """How many names a pattern gives, without making them."""
    # For each open brace: where it starts, its finished alternatives, and the current one.
    stack = [[0, 0, 1]]
    for position, character in enumerate(pattern):
        if character == "{":
            stack.append([position + 1, 0, 1])
        elif character == "," and len(stack) > 1:
            stack[-1][1:] = [stack[-1][1] + stack[-1][2], 1]
        elif character == "}" and len(stack) > 1:
            start, finished, current = stack.pop()
            stack[-1][2] *= _range_length(pattern[start:position]) or finished + current
    return stack[0][2]


def _range_length(text: str) -> int | None:
    if not (match := _RANGE.fullmatch(text)):
        return None
    if len(text) > 100:
        return MAX_SHARDS + 1
    first, last = (ord(end) if end.isalpha() else int(end) for end in match.group(1, 2))
    return abs(last - first) // (int(match[3] or 1) or 1) + 1


def matching_files(pattern: str, inventory: Inventory) -> list[str]:
    """The absolute path of each local file that a pattern names."""
    # A folder that exists is taken as it is, whatever characters are in its name.
    folder = next((parent for parent in Path(pattern).parents if os.path.isdir(parent)), Path())
    if "::" in pattern:
        folder = Path()
    rest = str(Path(pattern).relative_to(folder)) if folder != Path() else pattern
    base = os.path.abspath(folder)
    files, missing = [], []
    for name in expand_braces(rest):
        is_glob = re.search(r"[*?[]", name)
        for match in sorted(glob.glob(name, root_dir=base, recursive=True)) if is_glob else [name]:
            path = os.path.join(base, match)
            if not os.path.exists(path):
                missing.append(match)
            elif not is_hidden(os.path.basename(path)):
                files.append(path)
    inventory.lose_shards(missing, "missing from the pattern")
    return list(dict.fromkeys(files))
