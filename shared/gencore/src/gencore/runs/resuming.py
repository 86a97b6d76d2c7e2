"""Whether a folder may take a new run, and whether these settings may continue the one in it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from gencore.console import say
from gencore.errors import UserError
from gencore.runs.history import CONFIG_NAME, METRICS_NAME
from gencore.runs.model_files import MODEL_NAME
from gencore.runs.report import REPORT_NAME
from gencore.settings import RunConfig
from gencore.settings.schema import flatten, to_plain, updated
from gencore.settings.yaml_file import read_yaml

C = TypeVar("C", bound=RunConfig)


def with_absolute_paths(config: C) -> C:
    """The same data named from another working directory is the same data."""
    data = config.data
    if data is None or ":" in data.partition("/")[0]:  # an address, a pipe or a named set
        return config
    path = Path(data).expanduser()
    is_pattern = any(character in data for character in "*?[{")
    if is_pattern or _exists(path):
        return replace(config, data=str(path.resolve()))
    return config


def require_unused(folder: Path, package: str) -> None:
    """Refuse a folder without checkpoints in which a new run would overwrite someone's files."""
    if (folder / MODEL_NAME).exists():
        raise UserError(
            f"{folder} holds a finished model but no checkpoint to resume. Choose another "
            f"--run-dir, with --init-from {folder} to train that model further."
        )
    present = [n for n in (CONFIG_NAME, METRICS_NAME, REPORT_NAME) if (folder / n).exists()]
    if present and not _was_started_by(folder, package):
        raise UserError(
            f"{folder} holds a {present[0]} that is not from a {package} run. "
            "Move it, or choose another --run-dir."
        )


def continued(config: C, state: Mapping[str, Any], folder: Path) -> C:
    """The settings with which to go on from a checkpoint's `state`; a fixed one may not change."""
    if state["package"] != config.PACKAGE:
        raise UserError(f"{folder} holds a {state['package']} run. Choose another --run-dir.")
    # A run may have replaced what was asked for, say by the shape of its --init-from model.
    asked, used = flatten(state["requested"]), flatten(state["config"])
    used.setdefault("post_hoc_ema", False)  # the first checkpoints of format 1 lack it
    now = flatten(to_plain(config))
    changed = [key for key in used if key in now and now[key] not in (asked.get(key), used[key])]
    fixed = [key for key in used if _is_fixed(key, config) and key in now]
    refused = [key for key in changed if key in fixed]
    if "data" in refused and _was_moved(used["data"], now["data"]):
        refused.remove("data")  # the loader still compares the content
    if refused:
        raise UserError(
            f"{folder} holds a run with other settings: {_changes(refused, used, now)}. "
            f"Resume it with --config {folder / CONFIG_NAME}, or choose another --run-dir."
        )
    if changed:
        say(f"Changed since the checkpoint: {_changes(changed, used, now)}.")
    return updated(config, {key: used[key] for key in fixed if key not in changed})


def _is_fixed(key: str, config: RunConfig) -> bool:
    # These say how patiently or how fast to read the data, not what the data is.
    if key in ("source.max_bad_share", "source.stream_timeout", "source.fast_images"):
        return False
    return any(key == name or key.startswith(f"{name}.") for name in config.FIXED)


def _was_moved(before: str | None, after: str | None) -> bool:
    if before is None or after is None or not before.startswith("/"):
        return False
    return not _exists(Path(before)) and _exists(Path(after))


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # too long to be a path
        return False


def _was_started_by(folder: Path, package: str) -> bool:
    try:
        return package in read_yaml(folder / CONFIG_NAME)["versions"]
    except (UserError, KeyError, TypeError):
        return False


def _changes(keys: list[str], before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} was {before[key]!r} and is now {after[key]!r}" for key in keys)
