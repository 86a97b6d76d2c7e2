"""Settings files: YAML 1.2 or JSON, read strictly and within limits."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import yaml

from gencore.errors import UserError
from gencore.files import decode_text

MAX_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_VALUES = 10_000

_TAG = "tag:yaml.org,2002:"
_DIGITS = r"[0-9][0-9_]*"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": rf"[-+]?{_DIGITS}",
    "float": rf"[-+]?(({_DIGITS}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|\.inf)|\.nan",
    "merge": r"<<",
}
_HINTS = {
    r"'\t'": " Indent with spaces, not tabs.",
    "'`'": " Remove the Markdown fence.",
    "mapping values are not": " Check this line and the one before: comments start with #, "
    "a space follows each key's colon, and text that holds ': ' needs quotes.",
}
# Text copied from a web page has no-break spaces as indentation and after its keys.
_LAYOUT = re.compile(r'^[ \xa0]*(?:[\w."-]+:[ \xa0]+)?', re.MULTILINE)


class _Int(int):
    """A number that remembers its spelling: `run_dir: 2024_01` must not become 202401."""

    spelling: str


class _Float(float):
    spelling: str


class _Loader(yaml.SafeLoader):
    """Unlike PyYAML's own: `1e-4` is a number, `no` a word, `010` ten, a repeated key an error."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    _nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Gives up on a huge file long before its end."""
        self._nodes += 1
        if self._nodes > 2 * MAX_VALUES:  # keys count here too
            raise OverflowError
        return super().compose_node(parent, index)

    def construct_number(self, node: yaml.ScalarNode) -> _Int | _Float:
        is_int = node.tag == _TAG + "int"
        digits = self.construct_scalar(node).replace("_", "")
        number = _Int(digits) if is_int else _Float(self.construct_yaml_float(node))
        number.spelling = node.value
        return number

    def construct_text(self, node: yaml.ScalarNode) -> str:
        """JSON escapes an emoji as two surrogates, which PyYAML leaves apart."""
        return (
            self.construct_scalar(node)
            .encode("utf-16", "surrogatepass")
            .decode("utf-16", "surrogatepass")
        )

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes whatever either version of YAML would take for something other than text."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


for _name, _pattern in _SCALARS.items():
    _Loader.add_implicit_resolver(_TAG + _name, re.compile(f"^(?:{_pattern})$"), None)
    _Dumper.add_implicit_resolver(_TAG + _name, re.compile(f"^(?:{_pattern})$"), None)
_Dumper.add_representer(_Int, _Dumper.represent_int)
_Dumper.add_representer(_Float, _Dumper.represent_float)
_Loader.add_constructor(_TAG + "int", _Loader.construct_number)
_Loader.add_constructor(_TAG + "float", _Loader.construct_number)
_Loader.add_constructor(_TAG + "str", _Loader.construct_text)
# Research scripts dump their settings with this tag. It is read as the mapping that it holds.
_Loader.yaml_constructors[_TAG + "python/object:argparse.Namespace"] = _Loader.construct_yaml_map


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in a settings file; an empty file gives an empty one."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise UserError(f"{path} is over 1 MiB, the limit for settings. Is it the right file?")
    try:
        values = _parse(decode_text(raw).rstrip("\x1a"))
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
    return yaml.dump(dict(values), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


def _parse(text: str) -> Any:
    text = _LAYOUT.sub(lambda match: match[0].replace("\xa0", " "), text)
    if text.lstrip().startswith("{"):
        # JSON may be indented with tabs, which YAML forbids. Anything else fails below.
        try:
            json.loads(text)
            text = text.replace("\t", " ")
        except ValueError:
            pass
    loader = _Loader(text)
    node = loader.get_single_node()
    if node is None:
        return None
    _check_size(node)
    return loader.construct_document(node)


def _check_size(root: yaml.Node) -> None:
    """Count values as they will be once aliases are expanded, without expanding them."""
    pending, count = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise OverflowError
        if isinstance(node, yaml.MappingNode):
            pending += [(value, depth + 1) for _, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            pending += [(value, depth + 1) for value in node.value]
