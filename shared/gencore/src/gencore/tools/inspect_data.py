"""`gencore inspect DATA`: what the model will see, and what it will not."""

import itertools
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image
from tqdm import tqdm

from gencore import UserError
from gencore.command import to_json
from gencore.console import printable
from gencore.data import BadSample, Cache, IndexedSource, Sample, Source, look_of, open_source
from gencore.data.loader.bad_samples import AT_START, BAD, BROKEN, Skip, SkipStreak
from gencore.data.loader.records import records
from gencore.data.order import spread
from gencore.data.summary import SampleNotes, summary_lines
from gencore.files import write_text
from gencore.pictures import save_picture
from gencore.tools.commands import Inspect

_STREAM_LIMIT = 10_000
_EXAMPLES = 5
_UNITS = {"width": "px", "height": "px", "caption_length": "characters"}


@dataclass
class _Findings:
    usable: int = 0
    skips: list[Skip] = field(default_factory=list)
    sizes: dict[str, list[int]] = field(default_factory=lambda: {name: [] for name in _UNITS})
    labels: Counter[int] = field(default_factory=Counter)
    captioned: int = 0
    examples: dict[str, str] = field(default_factory=dict)

    def add(self, sample: Sample, image: Image.Image | None) -> None:
        self.usable += 1
        if image is not None:
            self.sizes["width"].append(image.width)
            self.sizes["height"].append(image.height)
        if sample.label is not None:
            self.labels[sample.label] += 1
        self.captioned += bool(sample.captions)
        self.sizes["caption_length"] += map(len, sample.captions)
        if sample.captions and len(self.examples) < _EXAMPLES:
            self.examples[sample.key] = sample.captions[0]


def inspect_data(args: Inspect) -> None:
    dump = _Dump(Path(args.dump).expanduser()) if args.dump else None
    source = open_source(args.data, args.source, need=(), quiet=True)
    has_images = not isinstance(source, Cache) and "image" in source.fields
    limit = args.limit or (None if isinstance(source, IndexedSource) else _STREAM_LIMIT)
    found, looked_at = _Findings(), SampleNotes(source)
    for record in tqdm(_records(source, limit), unit=" samples", disable=None, leave=False):
        if isinstance(record, Skip):
            found.skips.append(record)
            continue
        looked_at.add(record)
        try:
            image = record.image(channels=look_of(source).channels) if has_images else None
        except BadSample as error:
            found.skips.append(Skip(BAD, record.key, str(error)))
            continue
        found.add(record, image)
        if dump is not None and image is not None:
            dump.write(record, image)
    summary = _summarise(source, found, limit)
    summary["notes"] = looked_at.notes(saw_all=summary["read_all"])
    notes = (f"note: {note}" for note in summary["notes"])
    lines = [*summary_lines(source), *notes, *_lines(summary)]
    print(to_json(summary) if args.json else printable("\n".join(lines)))


def _records(source: Source, limit: int | None) -> Iterator[Sample | Skip]:
    count, streak = source.unit_count(), SkipStreak(source.name, AT_START)
    units = spread(count, min(limit or count, count)) if source.sample_count() else range(count)
    for _, _, sample in itertools.islice(records(source, units), limit):
        if isinstance(sample, Sample):
            streak.end()
        elif sample.kind != BAD:  # endless failing shards; bad samples count to the limit
            streak.add(sample)
        yield sample


def _summarise(source: Source, found: _Findings, limit: int | None) -> dict[str, Any]:
    assert source.inventory is not None
    names, look = dict(enumerate(source.classes)), look_of(source)
    bad = [skip for skip in found.skips if skip.kind == BAD]
    read = found.usable + len(found.skips)
    return {
        "kind": source.kind,
        "split": source.split,
        "splits": source.inventory.splits,
        "classes_from": source.inventory.classes_from,
        "captions_from": source.inventory.captions_from,
        "pictures": {"size": look.size, "channels": look.channels, **asdict(look.rendering)},
        "read_all": read >= len(source) if isinstance(source, IndexedSource) else read != limit,
        "usable": found.usable,
        "skipped": len(bad),
        "broken_shards": sum(skip.kind == BROKEN for skip in found.skips),
        **{name: _range(values) if values else None for name, values in found.sizes.items()},
        "captioned": found.captioned,
        "caption_examples": found.examples,
        "classes": {names.get(k, str(k)): count for k, count in sorted(found.labels.items())},
        "problems": [{"name": skip.key, "reason": skip.reason} for skip in found.skips],
    }


def _range(values: list[int]) -> dict[str, int]:
    return {"min": min(values), "median": statistics.median_low(values), "max": max(values)}


def _lines(summary: dict[str, Any]) -> Iterator[str]:
    part = "" if summary["read_all"] else " (of those read; --limit sets how many)"
    yield f"{summary['usable']:,} usable, {summary['skipped']:,} skipped{part}"
    for name, unit in _UNITS.items():
        if values := summary[name]:
            label = name.replace("_", " ")
            yield f"{label}: {values['min']} to {values['max']} {unit}, median {values['median']}"
    if classes := summary["classes"]:
        shown = [f"{name} ({count:,})" for name, count in itertools.islice(classes.items(), 20)]
        yield f"{len(classes)} classes: {', '.join(shown)}{', ...' * (len(classes) > 20)}"
    yield f"{summary['captioned']:,} with a caption"
    if 0 < summary["captioned"] < summary["usable"]:
        yield "  (a trainer that needs captions skips the others)"
    for key, caption in summary["caption_examples"].items():
        yield f"  {key}: {caption[:200]!r}"
    for problem in summary["problems"]:
        yield f"skipped {problem['name']}: {problem['reason']}"


class _Dump:
    def __init__(self, folder: Path) -> None:
        if folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise UserError(f"--dump {folder} is not an empty folder. Choose a new one.")
        self._folder = folder
        self._used: Counter[str] = Counter()

    def write(self, sample: Sample, image: Image.Image) -> None:
        # A shard's names are not to be trusted as paths.
        name = sample.path.stem if sample.path else re.split(r"[/\\]", sample.key)[-1]
        base = name.encode(errors="replace")[:200].decode(errors="ignore").lstrip(".") or "sample"
        stem = base
        while self._used[stem.lower()]:  # class folders repeat their file names
            self._used[base.lower()] += 1
            stem = f"{base}-{self._used[base.lower()]}"
        self._used[stem.lower()] = 1
        save_picture(image, self._folder / f"{stem}.png")
        if sample.captions:
            write_text(self._folder / f"{stem}.txt", "\n".join(sample.captions))
