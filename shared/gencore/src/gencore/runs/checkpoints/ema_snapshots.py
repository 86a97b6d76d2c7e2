"""Snapshots of a run's power-function averages, and mixing an average of any width from them."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from gencore.console import say, warn
from gencore.errors import UserError
from gencore.runs.tensor_files import write_tensors
from gencore.settings.schema import EmaWidth, check_value
from gencore.training.power_ema import WIDTHS, Profile, mixing_weights

FORMAT = 1
FOLDER_NAME = "averages"


def list_snapshots(run: Path) -> dict[int, Path]:
    """Snapshots by rising step."""
    paths = (run / FOLDER_NAME).glob("step-*.safetensors")
    matches = ((re.fullmatch(r"step-(\d{8,})", path.stem), path) for path in paths)
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def write_snapshot(run: Path, step: int, updates: int, tensors: dict[str, Tensor]) -> None:
    metadata = {"snapshot_format": str(FORMAT), "updates": str(updates)}
    metadata["widths"] = json.dumps(WIDTHS)
    write_tensors(tensors, metadata, run / FOLDER_NAME / f"step-{step:08d}.safetensors")


def drop_snapshots_after(run: Path, step: int) -> None:
    """Those steps are about to be taken again, perhaps with other settings."""
    for later, path in list_snapshots(run).items():
        if later > step:
            path.unlink()


def mix(run: Path, width: float, until: int) -> tuple[int, dict[str, Tensor]]:
    """The step of the last snapshot up to `until`, and the average of this width at that step."""
    check_value(width, EmaWidth, "ema_width")
    snapshots = {step: path for step, path in list_snapshots(run).items() if step <= until}
    if not snapshots:
        raise UserError(
            f"{run} has no snapshots of averages up to step {until}, which --ema-width needs. "
            "Train with --post-hoc-ema, or leave out --ema-width."
        )
    # Keyed by profile: skipped updates can leave two snapshots of the same time.
    files: dict[Profile, Path] = {}
    for path in snapshots.values():
        with _opened(path) as stored:
            notes = stored.metadata()
            files |= {(int(notes["updates"]), w): path for w in json.loads(notes["widths"])}
    step, now = max(snapshots), max(files)[0]
    if len(snapshots) < 4 and (now, width) not in files:
        warn(f"{len(snapshots)} snapshot(s) give only a rough average of width {width}.")

    weights = mixing_weights(list(files), (now, width)).tolist()
    tensors: dict[str, Tensor] = {}
    for ((_, kept), path), weight in zip(files.items(), weights, strict=True):
        for name, tensor in _read(path, f"{kept}/"):
            tensors[name] = tensors.get(name, 0) + weight * tensor.float()
    tensors |= dict(_read(snapshots[step], "copied/"))
    say(f"Mixed the average of width {width} at step {step} from {len(snapshots)} snapshot(s).")
    return step, tensors


def _read(path: Path, prefix: str) -> Iterator[tuple[str, Tensor]]:
    with _opened(path) as stored:
        for key in stored.keys():  # noqa: SIM118
            if key.startswith(prefix):
                yield key.removeprefix(prefix), stored.get_tensor(key)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as stored:
            if int(found := (stored.metadata() or {})["snapshot_format"]) > FORMAT:
                raise UserError(f"{path} has snapshot format {found}. Upgrade to read it.")
            yield stored
    except (SafetensorError, ValueError, KeyError) as error:
        raise UserError(
            f"{path} is damaged ({error}). Move it away; the other snapshots will do."
        ) from None
