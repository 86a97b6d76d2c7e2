"""Plain values to and from nested, frozen dataclasses, with every type and range checked."""

import dataclasses
import difflib
import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from gencore.errors import UserError

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Range:
    description: str
    holds: Callable[[float], bool]


Count = Annotated[int, Range("0 or more", lambda value: value >= 0)]
PositiveCount = Annotated[int, Range("1 or more", lambda value: value >= 1)]
NonNegative = Annotated[float, Range("0 or more", lambda value: value >= 0)]
Positive = Annotated[float, Range("above 0", lambda value: value > 0)]
Fraction = Annotated[float, Range("between 0 and 1", lambda value: 0 <= value <= 1)]
BelowOne = Annotated[float, Range("0 or more, and below 1", lambda value: 0 <= value < 1)]
EmaWidth = Annotated[float, Range("above 0 and below 0.2886", lambda value: 0 < value < 12**-0.5)]

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TRUTH |= {"1": True, "0": False}
_CLOSE = 0.8
# What other trainers call our settings. The first of ours that a command has is the one meant.
_SYNONYMS = {
    "data": "dataset dataset_name data_dir data_path train_data_dir images input",
    "run_dir": "out output output_dir outdir out_dir save_dir logdir results_dir resume",
    "out": "output output_dir outdir out_dir save_dir",
    "max_steps": "steps iterations iters max_iters max_train_steps train_steps total_steps",
    "epochs": "num_epochs num_train_epochs",
    "time_budget": "time duration max_time minutes hours",
    "global_batch_size": "batch batch_size bs train_batch_size",
    "accumulation": "gradient_accumulation_steps grad_accum",
    "image_size": "resolution res size img_size",
    "lr": "learning_rate",
    "warmup_steps": "warmup lr_warmup_steps",
    "max_grad_norm": "grad_clip clip_grad gradient_clip_val",
    "ema_decay": "ema ema_rate use_ema",
    "init_from": "pretrained pretrained_model_name_or_path checkpoint ckpt weights",
    "precision": "mixed_precision amp fp16 bf16 dtype",
    "nproc": "gpus num_gpus devices nproc_per_node num_processes",
    "workers": "num_workers dataloader_num_workers",
    "activation_checkpointing": "gradient_checkpointing",
    "save_every": "checkpointing_steps save_steps",
    "wandb_project": "wandb report_to",
    "steps": "num_inference_steps num_steps",
    "guidance": "cfg cfg_scale guidance_scale",
    "num": "n count num_samples num_images",
    "prompt": "caption text",
    "init_image": "image input_image",
}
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


def updated(settings: T, values: Mapping[str, Any], prefix: str = "") -> T:
    """A copy of `settings` with `values`, nested or dotted, converted to their fields' types."""
    cls: Any = type(settings)
    hints = _field_types(cls)
    changes: dict[str, Any] = {}
    groups: dict[str, dict[str, Any]] = {}
    for key, value in flatten(values).items():
        name, _, rest = key.partition(".")
        is_group = name in hints and dataclasses.is_dataclass(getattr(settings, name))
        if is_group and rest:
            groups.setdefault(name, {})[rest] = value
        elif is_group and (value is None or type(value) is type(getattr(settings, name))):
            groups.setdefault(name, {}).update(to_plain(value) or {})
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


def suggest(key: str, known: Iterable[str], spell: Callable[[str], str] = "`{}`".format) -> str:
    """A sentence that names the known key which a mistyped, misplaced or foreign one means."""
    known = list(known)
    meant = (ours for ours, theirs in _SYNONYMS.items() if key.lower() in theirs.split())
    if synonym := next((name for name in meant if name in known), None):
        return f"Did you mean {spell(synonym)}?"

    def likeness(other: str) -> float:
        pairs = (key, other), (key.rpartition(".")[2], other.rpartition(".")[2])
        whole, last = (difflib.SequenceMatcher(None, a.lower(), b).ratio() for a, b in pairs)
        return max(whole, 0.95 * last, _CLOSE * other.startswith(f"{key}."))

    best = max(known, key=likeness)
    if likeness(best) >= _CLOSE:
        return f"Did you mean {spell(best)}?"
    return f"See {'--help-all' if 'run_dir' in known else '--help'} for the list."


@functools.cache
def _field_types(cls: Any) -> dict[str, Any]:
    hints = get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.compare}


def check_value(value: Any, hint: Any, key: str) -> Any:
    """`value` as the type `hint`, or an error that names the setting `key`."""
    try:
        return _as_type(value, hint, key)
    except (TypeError, ValueError, KeyError, OverflowError):
        shown = "empty" if value is None else repr(value)[:200]
        raise UserError(f"`{key}` must be {_describe(hint)}, not {shown}.") from None


def _as_type(value: Any, hint: Any, key: str) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        value = _as_type(value, arguments[0], key)
        if not all(rule.holds(value) for rule in arguments[1:] if isinstance(rule, Range)):
            raise ValueError
        return value
    if origin in (Union, UnionType):
        for option in sorted(arguments, key=lambda option: option is not NoneType):
            try:
                return _as_type(value, option, key)
            except (TypeError, ValueError, KeyError):
                continue
        raise TypeError
    if origin is Literal:
        return {str(option).lower(): option for option in arguments}[str(value).strip().lower()]
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        types = [arguments[0]] * len(items) if arguments[-1] is ... else arguments
        return tuple(_as_type(item, kind, key) for item, kind in zip(items, types, strict=True))
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return updated(hint(), dict(to_plain(value)), f"{key}.")
    return _as_scalar(value, hint)


def _as_scalar(value: Any, kind: type) -> Any:
    if kind is NoneType and value in (None, "None", "null"):
        return None
    if kind is bool:
        return _TRUTH[str(value).strip().lower()]
    if isinstance(value, bool) or not isinstance(value, int | float | str | os.PathLike):
        raise TypeError
    if kind is str:
        return getattr(value, "spelling", str(value))
    if kind is int and (isinstance(value, int) or str(value).strip().isdecimal()):
        return int(str(value))
    number = float(str(value))
    if kind is float and not math.isnan(number):
        return number
    if kind is int and number.is_integer():
        return int(number)
    raise TypeError


def _describe(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        rules = [rule.description for rule in arguments[1:] if isinstance(rule, Range)]
        kind = "a number" if arguments[0] is float and rules else _describe(arguments[0])
        return kind + "".join(f" ({rule})" for rule in rules)
    if origin in (Union, UnionType):
        return " or ".join(map(_describe, arguments))
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    if origin is tuple:
        length = "" if arguments[-1] is ... else f" of {len(arguments)}"
        return f"a list{length}, each {_describe(arguments[0])}"
    return _TYPE_NAMES.get(hint, "a mapping")
