"""Plain values to and from nested, frozen dataclasses, with every type and range checked."""

import dataclasses
import functools
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from annotated_types import Ge, Gt, Le, Lt
from pydantic import AfterValidator, TypeAdapter

from gencore.errors import UserError
from gencore.settings.suggestions import suggest

T = TypeVar("T")

Count = Annotated[int, Ge(0)]
PositiveCount = Annotated[int, Ge(1)]
NonNegative = Annotated[float, Ge(0)]
Positive = Annotated[float, Gt(0)]
Fraction = Annotated[float, Ge(0), Le(1)]
BelowOne = Annotated[float, Ge(0), Lt(1)]
EmaWidth = Annotated[float, Gt(0), Lt(0.2886)]
# Past these limits a value is a slip, which would otherwise show only when memory runs out.
MOST_SAMPLES = 2**20
SampleCount = Annotated[int, Ge(1), Le(MOST_SAMPLES)]
Side = Annotated[int, Ge(1), Le(4096)]
Width = Annotated[int, Ge(1), Le(16384)]
Depth = Annotated[int, Ge(1), Le(256)]
Channels = Literal["auto", 1, 3, 4]


def sides(size: str | int | Sequence[int]) -> tuple[int, int]:
    """The height and width of a square's side, of "WIDTHxHEIGHT", or of (height, width)."""
    if isinstance(size, str):
        width_first = re.split("[xX×]", size, maxsplit=1)
        return int(width_first[-1]), int(width_first[0])
    return (int(size[0]), int(size[-1])) if isinstance(size, Sequence) else (size, size)


def as_size(height: int, width: int) -> str | int:
    """As --image-size is written."""
    return width if height == width else f"{width}x{height}"


def _checked_size(size: str | int) -> str | int:
    return as_size(*map(_adapter(Side).validate_python, sides(size)))


Size = Annotated[str | int, AfterValidator(_checked_size)]

_BOUNDS = {Ge: "{.ge} or more", Gt: "above {.gt}", Le: "at most {.le}", Lt: "below {.lt}"}
_TYPE_NAMES = {
    int: "a whole number",
    float: "a number such as 0.5 or 1e-4",
    bool: "true or false",
    str: "text",
    NoneType: "null",
}


def to_plain(settings: Any) -> Any:
    """Dataclasses become dicts and tuples lists, as JSON and YAML hold them."""
    if dataclasses.is_dataclass(settings):
        names = (field.name for field in dataclasses.fields(settings) if field.compare)
        return {name: to_plain(getattr(settings, name)) for name in names}
    if isinstance(settings, tuple | list):
        return [to_plain(item) for item in settings]
    return settings


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one mapping with dotted keys, hyphens turned into underscores."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        key = prefix + str(name).strip().replace("-", "_")
        entries = flatten(value, f"{key}.") if isinstance(value, Mapping) else {key: value}
        if repeated := entries.keys() & flat.keys():
            raise UserError(f"The setting `{min(repeated)}` is given twice.")
        flat |= entries
    return flat


def is_among(key: str, names: Iterable[str]) -> bool:
    """Whether a dotted key is one of `names`, or lies in a group that is."""
    return f"{key}.".startswith(tuple(f"{name}." for name in names))


def updated(settings: T, values: Mapping[str, Any], prefix: str = "") -> T:
    """A copy of `settings` with `values`, nested or dotted, converted to their fields' types.

    A key such as `betas.1` changes one item of a list.
    """
    cls: Any = type(settings)
    hints = _field_types(cls)
    changes: dict[str, Any] = {}
    groups: dict[str, dict[str, Any]] = {}
    for key, value in flatten(values).items():
        name, _, rest = key.partition(".")
        current = changes.get(name, getattr(settings, name)) if name in hints else None
        is_group = dataclasses.is_dataclass(current)
        if is_group and rest:
            groups.setdefault(name, {})[rest] = value
        elif is_group and (value is None or type(value) is type(current)):
            groups.setdefault(name, {}).update(to_plain(value) or {})
        elif isinstance(current, tuple) and rest in map(str, range(len(current))):
            items = [value if str(place) == rest else item for place, item in enumerate(current)]
            changes[name] = check_value(items, hints[name], prefix + name)
        elif name in hints and not is_group and not rest:
            changes[name] = check_value(value, hints[name], prefix + key)
        else:
            known = [prefix + known for known in flatten(to_plain(settings))]
            raise UserError(f"Unknown setting `{prefix}{key}`. {suggest(prefix + key, known)}")
    for name, group in groups.items():
        changes[name] = updated(getattr(settings, name), group, f"{prefix}{name}.")
    return dataclasses.replace(settings, **changes)  # type: ignore[type-var]


def checked(settings: T) -> T:
    """`settings` with every value converted and in range, however it was built."""
    return updated(settings, to_plain(settings))


@functools.cache
def _field_types(cls: Any) -> dict[str, Any]:
    hints = get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.compare}


def check_value(value: Any, hint: Any, key: str) -> Any:
    """`value` as the type `hint`, or an error that names the setting `key`."""
    try:
        return _adapter(hint).validate_python(_respelt(value, hint))
    except ValueError:
        shown = "empty" if value in (None, []) else repr(value)[:200]
        raise UserError(f"`{key}` must be {_describe(hint)}, not {shown}.") from None


_adapter = functools.cache(TypeAdapter)


def _respelt(value: Any, hint: Any) -> Any:
    """People write None, 1e5 for a count, `muon` for `Muon`, and one item in place of a list."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Annotated, Union, UnionType):
        is_unset = NoneType in arguments and value in (None, "None", "null")
        return None if is_unset else _respelt(value, arguments[0])
    if origin is Literal:
        return {str(one).lower(): one for one in arguments}.get(str(value).strip().lower(), value)
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return [_respelt(item, arguments[0]) for item in items]
    if isinstance(value, bool) and hint is not bool:
        raise ValueError
    if hint is bool or not isinstance(value, int | float | str | os.PathLike):
        return value
    text = str(value)
    if hint is str or text.strip().isdecimal():  # a float would round a long seed
        return text
    number = float(text.replace(".inf", "inf"))
    return None if math.isnan(number) else number


def _describe(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if hint == Size:
        return "a side such as 128, or a width and height such as 128x96 (1 or more, at most 4096)"
    if origin is Annotated:
        rules = [_BOUNDS[type(rule)].format(rule) for rule in arguments if type(rule) in _BOUNDS]
        kind = "a number" if arguments[0] is float and rules else _describe(arguments[0])
        return f"{kind} ({', and '.join(rules)})" if rules else kind
    if origin in (Union, UnionType):
        return " or ".join(map(_describe, arguments))
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    if origin is tuple:
        length = "" if arguments[-1] is ... else f" of {len(arguments)}"
        return f"a list{length}, each {_describe(arguments[0])}"
    return _TYPE_NAMES.get(hint, "a mapping")
