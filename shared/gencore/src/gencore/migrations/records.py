"""Caches' manifests, optimizers' states and model files as earlier releases stored them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gencore.migrations.settings import upgraded_source

FIRST_RULES_NOTE = (
    "The data is listed as version 0.1 listed it, so that what it stored keeps its samples and "
    "labels. A new run or cache may read the data differently."
)


def upgraded(manifest: dict[str, Any]) -> dict[str, Any]:
    """The first release kept no hash or account of the data, and the second named its rules."""
    source = {"content": None, "inventory": {"notes": [FIRST_RULES_NOTE]}} | manifest["source"]
    source = upgraded_source(source)
    inventory = {key: value for key, value in source["inventory"].items() if key != "reader"}
    return manifest | {"source": source | {"inventory": inventory}}


def has_first_rules(manifest: dict[str, Any]) -> bool:
    """Whether the first release's rules listed the data of this upgraded manifest."""
    notes = manifest["source"]["inventory"]["notes"]
    return any(note.startswith("The data is listed as version 0.1") for note in notes)


def with_losses_of_cache(
    manifest: dict[str, Any], counts: dict[str, int], skipped: dict[str, str]
) -> tuple[dict[str, int], dict[str, str]]:
    """Runs of version 0.1 recorded what their cache skipped only in its manifest."""
    lost = {name: max(counts.get(name, 0), n) for name, n in manifest.get("counts", {}).items()}
    return counts | lost, skipped | manifest.get("skipped", {})


def upgraded_moments(moments: dict[str, Any]) -> dict[str, Any]:
    """One parameter's optimizer state. The first Muon called its mean gradient momentum."""
    return {"exp_avg" if name == "momentum" else name: value for name, value in moments.items()}


def content_of_statistics(path: Path, images: Iterable[Path], current: str) -> str | None:
    """The first release kept no hash of the images. If none is newer, it is the `current` one."""
    written = path.stat().st_mtime_ns
    changes = (max(stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, images))
    return current if all(change <= written for change in changes) else None
