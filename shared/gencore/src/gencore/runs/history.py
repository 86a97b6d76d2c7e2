"""What a run folder says of itself, apart from its weights. Imports no torch."""

import json
import math
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from gencore.console import warn
from gencore.data.cache.manifest import CACHE_MANIFEST
from gencore.data.loader.bad_samples import BAD, BROKEN, EMPTY, FILTERED
from gencore.errors import UserError
from gencore.settings.yaml_file import read_yaml

CONFIG_NAME, METRICS_NAME, SKIPPED_NAME = "config.yaml", "metrics.jsonl", "skipped.jsonl"
SPEEDS = ("samples_per_s", "mfu")

Point = tuple[float, float]


def read_metrics(folder: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each whole line of a run's metrics, after the offset at which it ends."""
    offset = 0
    for line, row in _objects(folder / METRICS_NAME):
        offset += len(line)
        if line.endswith(b"\n") and isinstance(row.get("step"), int):
            yield offset, row


def note_skipped(folder: Path, reasons: Mapping[str, str]) -> None:
    """Add to the run's list of bad samples those that it lacks."""
    known = _skipped(folder) if reasons else {}
    if new := [{"name": name, "reason": why} for name, why in reasons.items() if name not in known]:
        with (folder / SKIPPED_NAME).open("a") as file:
            file.writelines(json.dumps({"format": 1, **entry}) + "\n" for entry in new)


def is_run(folder: Path) -> bool:
    return (folder / CONFIG_NAME).is_file() and (folder / METRICS_NAME).is_file()


@dataclass(frozen=True)
class History:
    folder: Path
    package: str
    settings: dict[str, Any]
    versions: dict[str, Any]
    step: int
    series: dict[str, list[Point]]
    """Each logged number by step, but for those in `counts`."""
    counts: dict[str, int]
    """What was skipped or filtered so far."""
    skipped: dict[str, str]
    """The first bad samples, each with its reason."""

    @classmethod
    def read(cls, folder: Path, *, quiet: bool = False) -> Self:
        folder = folder.expanduser()
        settings = read_yaml(folder / CONFIG_NAME) if is_run(folder) else {}
        versions = settings.pop("versions", None)
        names = versions.keys() - {"format", "gencore", "torch"} if type(versions) is dict else ()
        if not names or not isinstance(settings.get("max_steps"), int):
            raise UserError(
                f"{folder} is not a run folder. Give one that holds a trainer's {CONFIG_NAME} "
                f"and {METRICS_NAME}."
            )
        series: dict[str, list[Point]] = defaultdict(list)
        unread = []
        for number, (line, row) in enumerate(_objects(folder / METRICS_NAME), start=1):
            if not isinstance(row.get("step"), int):
                unread += [number] if line.strip() else []
                continue
            for name, value in row.items():
                if type(value) in (int, float) and math.isfinite(value):
                    series[name].append((row["step"], value))
        if unread and not quiet:
            warn(
                f"{len(unread):,} line(s) of {folder / METRICS_NAME}, first line {unread[0]}, are "
                "not a JSON object with a whole `step`, and are left out."
            )
        step = int(series.pop("step", [(0, 0)])[-1][0])
        counts = {name: int(series.pop(name)[-1][1]) for name in list(series) if _is_count(name)}
        skipped = _skipped(folder)
        # A run that encodes its data first meets the bad samples there, and never again.
        cache = _cache_summary(folder / "cache" / CACHE_MANIFEST)
        for name, count in cache.get("counts", {}).items():
            counts[name] = counts.get(name, 0) + count
        skipped |= cache.get("skipped", {})
        place = folder.resolve()
        return cls(place, min(names), settings, versions, step, dict(series), counts, skipped)

    def latest(self, until: float = math.inf) -> dict[str, Point]:
        """The last value of each number, with its step."""
        earlier = {k: [p for p in points if p[0] <= until] for k, points in self.series.items()}
        return {name: points[-1] for name, points in earlier.items() if points}

    def resume_command(self) -> str:
        flags = ["--config", str(self.folder / CONFIG_NAME), "--run-dir", str(self.folder)]
        return shlex.join([f"{self.package}-train", *flags])


def _is_count(name: str) -> bool:
    return name in (BAD, BROKEN, EMPTY, "skipped_updates") or name.startswith(f"{FILTERED}/")


def _skipped(folder: Path) -> dict[str, str]:
    entries = (entry for _, entry in _objects(folder / SKIPPED_NAME) if "name" in entry)
    return {str(entry["name"]): str(entry.get("reason")) for entry in entries}


def _cache_summary(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _objects(path: Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Each line with its JSON object, which is empty if the line holds none."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            yield line, row if isinstance(row, dict) else {}
