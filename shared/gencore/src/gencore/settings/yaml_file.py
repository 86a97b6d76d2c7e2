"""Settings files: YAML or JSON, read strictly and within limits."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import yaml

from gencore.errors import UserError
from gencore.files import decode_text

MAX_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_VALUES = 10_000

_TAG = "tag:yaml.org,2002:"
_HINTS = {
    r"'\t'": " Indent with spaces, not tabs.",
    "'`'": " Remove the Markdown fence.",
    "mapping values are not": " Check this line and the one before: comments start with #, "
    "a space follows each key's colon, and text that holds ': ' needs quotes.",
}
# Text copied from a web page has no-break spaces as indentation and after its keys.
_LAYOUT = re.compile(r'^[ \xa0-]*(?:[\w."-]+:[ \xa0]+)?', re.MULTILINE)


class _Loader(yaml.SafeLoader):
    """Unlike PyYAML's own, it refuses a repeated key, and a huge file long before its end."""

    _nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._nodes += 1
        if self._nodes > 2 * MAX_VALUES:  # keys count here too
            raise OverflowError
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge":
                if key.value in seen:
                    problem = f"the key {key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# Research scripts dump their settings with this tag. It is read as the mapping that it holds.
_NAMESPACE = {_TAG + "python/object:argparse.Namespace": _Loader.construct_yaml_map}
_Loader.yaml_constructors = _Loader.yaml_constructors | _NAMESPACE


class _TextLoader(_Loader):
    """Values stay text, as in flags, so that `run_dir: 2024_01` cannot become 202401."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


_TextLoader.add_implicit_resolver(_TAG + "null", re.compile("^(?:~|null|Null|NULL|)$"), None)
_TextLoader.add_implicit_resolver(_TAG + "merge", re.compile("^<<$"), None)


def settings_text(path: Path) -> str:
    """A settings file's text, with plain spaces in its layout."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise UserError(f"{path} is over 1 MiB, the limit for settings. Is it the right file?")
    return _LAYOUT.sub(lambda match: match[0].replace("\xa0", " "), decode_text(raw))


def read_yaml(path: Path, *, as_text: bool = False) -> dict[str, Any]:
    """The mapping in a file. With `as_text`, it is left to each setting to convert its value."""
    try:
        values = _parse(settings_text(path), _TextLoader if as_text else _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "".join(hint for sign, hint in _HINTS.items() if sign in str(error.problem))
        raise UserError(f"{path}{line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    except (RecursionError, OverflowError):
        raise UserError(
            f"{path} is past the limits for settings: {MAX_DEPTH} levels, {MAX_VALUES:,} values."
        ) from None
    if not isinstance(values, dict | None):
        raise UserError(f"{path} must hold lines of the form `key: value`.")
    return values or {}


def dump_yaml(values: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(values), sort_keys=False, allow_unicode=True, width=1000)


def _parse(text: str, kind: type[_Loader]) -> Any:
    with suppress(json.JSONDecodeError):  # YAML forbids JSON's tabs, and splits its escaped emoji
        return _within_limits(json.loads(text, object_pairs_hook=_once_each))
    loader = kind(text)
    node = loader.get_single_node()
    return node and loader.construct_document(_within_limits(node))


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).most_common(1):
        if count > 1:
            raise yaml.MarkedYAMLError(problem=f"the key {key!r} is given twice")
    return dict(pairs)


def _within_limits(root: Any) -> Any:
    """Counts values, or YAML's nodes as they will be once aliases are expanded."""
    pending, count = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise OverflowError
        if isinstance(node, yaml.MappingNode | dict):
            pairs = node.items() if isinstance(node, dict) else node.value
            pending += [(value, depth + 1) for _, value in pairs]
        elif isinstance(node, yaml.SequenceNode | list):
            items = node if isinstance(node, list) else node.value
            pending += [(value, depth + 1) for value in items]
    return root
