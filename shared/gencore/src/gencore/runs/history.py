"""What a run folder says of itself, apart from its weights. Imports no torch."""

import json
import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any, Self

from gencore.console import warn
from gencore.data.cache.manifest import CACHE_MANIFEST
from gencore.data.loader.bad_samples import BAD, BROKEN, EMPTY, FILTERED
from gencore.errors import UserError
from gencore.migrations.records import with_losses_of_cache
from gencore.run_folder import CONFIG_NAME, EVALUATIONS_NAME, METRICS_NAME, SKIPPED_NAME, is_run
from gencore.secrets import without_secrets
from gencore.settings.yaml_file import read_yaml

SPEEDS = ("samples_per_s", "mfu")
_MOST_LINES = 4000

Point = tuple[float, float]


def end_of_step(path: Path, step: int) -> int:
    """Where the last whole line of the metrics up to `step` ends. It is sought from the end."""
    if not path.stat().st_size:
        return 0
    with path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as text:
        end = text.rfind(b"\n") + 1
        while end:
            start = text.rfind(b"\n", 0, end - 1) + 1
            found = _object(text[start:end]).get("step")
            if isinstance(found, int) and found <= step:
                break
            end = start
    return end


def append_lines(path: Path, lines: Iterable[str]) -> None:
    """Half a line, which a full disk may have left, is ended first, so that only it is lost."""
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        start = "" if file.read(1) in b"\n" else "\n"
        file.write((start + "".join(f"{line}\n" for line in lines)).encode())


def note_skipped(folder: Path, reasons: Mapping[str, str]) -> None:
    """Add to the run's list of bad samples those that it lacks."""
    known = _skipped(folder) if reasons else {}
    if new := [{"name": name, "reason": why} for name, why in reasons.items() if name not in known]:
        append_lines(folder / SKIPPED_NAME, (json.dumps({"format": 1, **entry}) for entry in new))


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
    def read(cls, folder: Path, *, quiet: bool = False, thinned: bool = False) -> Self:
        """`thinned` reads only enough of a long log to draw its curves."""
        folder = folder.expanduser()
        settings = without_secrets(read_yaml(folder / CONFIG_NAME)) if is_run(folder) else {}
        versions, *_ = (settings.pop(key, None) for key in ("versions", "given", "revisions"))
        names = versions.keys() - {"format", "gencore", "torch"} if type(versions) is dict else ()
        if not names or not isinstance(settings.get("max_steps"), int):
            raise UserError(
                f"{folder} is not a run folder. Give one that holds a trainer's {CONFIG_NAME} "
                f"and {METRICS_NAME}."
            )
        series: dict[str, list[Point]] = defaultdict(list)
        unread = []
        for number, line in (_thinned if thinned else _lines)(folder / METRICS_NAME):
            row = _object(line)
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
        manifest = folder / "cache" / CACHE_MANIFEST
        cache = _object(manifest.read_bytes()) if manifest.is_file() else {}
        counts, skipped = with_losses_of_cache(cache, counts, _skipped(folder))
        place = folder.resolve()
        return cls(place, min(names), settings, versions, step, dict(series), counts, skipped)

    def latest(self, until: float = math.inf) -> dict[str, Point]:
        """The last value of each number, with its step."""
        earlier = {k: [p for p in points if p[0] <= until] for k, points in self.series.items()}
        return {name: points[-1] for name, points in earlier.items() if points}

    def evaluations(self) -> list[dict[str, Any]]:
        """What `-eval` has recorded, oldest first."""
        entries = (_object(line) for _, line in _lines(self.folder / EVALUATIONS_NAME))
        known = [entry for entry in entries if entry.get("format") == 1]
        return [e for e in known if type(e.get("how")) is type(e.get("scores")) is dict]

    def resume_command(self) -> str:
        flags = ["--config", str(self.folder / CONFIG_NAME), "--run-dir", str(self.folder)]
        return shlex.join([f"{self.package}-train", *flags])


def _is_count(name: str) -> bool:
    return name in (BAD, BROKEN, EMPTY, "skipped_updates") or name.startswith(f"{FILTERED}/")


def _skipped(folder: Path) -> dict[str, str]:
    entries = (_object(line) for _, line in _lines(folder / SKIPPED_NAME))
    return {str(entry["name"]): str(entry.get("reason")) for entry in entries if "name" in entry}


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    if path.is_file():
        with path.open("rb") as file:
            yield from enumerate(file, start=1)


def _thinned(path: Path) -> Iterator[tuple[int, bytes]]:
    """A few thousand evenly spaced lines of each kind, so that rare ones with scores all stay."""
    totals, seen = Counter(line.count(b":") for _, line in _lines(path)), Counter[int]()
    for number, line in _lines(path):
        kind = line.count(b":")  # its number of values
        if seen[kind] % (totals[kind] // _MOST_LINES + 1) == 0 or seen[kind] >= totals[kind] - 1:
            yield number, line
        seen[kind] += 1


def _object(text: bytes) -> dict[str, Any]:
    """The text's JSON object, which is empty if it holds none."""
    try:
        row = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return row if isinstance(row, dict) else {}
