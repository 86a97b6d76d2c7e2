"""Which setting won: a row for each group of runs that differ only in their seed."""

import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from gencore.runs.history import History
from gencore.runs.plan import Plan
from gencore.secrets import shareable
from gencore.settings import flatten

Table = list[list[str | float]]
"""A header, then the rows. Text stays `str`, and only what is a number is one."""

# Where, and how talkatively, a run trains does not make it another experiment.
_INCIDENTAL = re.compile(
    r"seed|run_dir|wandb_.*|tensorboard|device|devices|nproc|nnodes|node_rank|master_.*|workers"
    r"|collective_timeout|peak_tflops|(log|save|keep|sample|eval)_every|keep_last|share_data"
    r"|first_sample|preview_count"
)
# Where a time budget chose these, they follow the clock, and differ between any two runs.
_OF_THE_LENGTH = {"max_steps", "warmup_steps", "ema_decay", "ema_start"}


def score_table(runs: Sequence[History]) -> Table:
    """Each score's mean and standard deviation over seeds, in a column for each way to take it."""
    groups: dict[str, dict[Any, History]] = defaultdict(dict)
    for run in runs:
        settings = {"package": run.package, **flatten(run.settings)}
        plan = Plan.read(run.folder) if settings.get("time_budget") else None
        settings |= dict.fromkeys(_OF_THE_LENGTH & {*plan.settings} if plan else (), "planned")
        same = {key: value for key, value in settings.items() if not _INCIDENTAL.fullmatch(key)}
        groups[json.dumps(same, sort_keys=True)][settings.get("seed")] = run
    settings_of = [json.loads(group) for group in groups]
    scores_of = [[_scores(run) for run in group.values()] for group in groups.values()]
    ways = sorted({way for group in scores_of for scores in group for way in scores})

    names = [" ".join(run.folder.name for run in group.values()) for group in groups.values()]
    columns: Table = [["runs", *names]]
    for key in differing_keys(settings_of):
        columns.append([key, *(_cell(settings.get(key, "")) for settings in settings_of)])
    columns.append(["seeds", *map(len, scores_of)])
    for title, way in zip(_titles(ways), ways, strict=True):
        found = [[scores[way] for scores in group if way in scores] for group in scores_of]
        columns.append([f"{title} mean", *(fmean(values) if values else "" for values in found)])
        columns.append([f"{title} std", *(stdev(values) if values[1:] else "" for values in found)])
        # A score's own count of seeds is shown only where some seed lacks it.
        if any(0 < len(some) < len(group) for some, group in zip(found, scores_of, strict=True)):
            columns.append([f"{title} seeds", *map(len, found)])
    return shareable([list(row) for row in zip(*columns, strict=True)])


def _scores(run: History) -> dict[tuple[str, str], float]:
    """By their name and how they were taken. Of repeats, the last counts."""
    scores = {}
    for entry in run.evaluations():
        is_final = entry["how"].get("best") or entry.get("step") == run.settings["max_steps"]
        how = flatten(entry["how"]) | {"step": "last" if is_final else entry.get("step")}
        how["package"] = run.package
        for name, value in entry["scores"].items():
            if isinstance(value, int | float):
                scores[name, json.dumps(how, sort_keys=True)] = value
    return scores


def _titles(ways: Sequence[tuple[str, str]]) -> list[str]:
    """Each score's name, with whatever tells it from the other columns of that name."""
    titles = []
    for name, how in ways:
        namesakes = [json.loads(other) for same, other in ways if same == name]
        keys = differing_keys(namesakes, all_of=True)
        told = ", ".join(f"{key} {json.loads(how).get(key)}" for key in keys)
        titles.append(f"{name} ({told})" if told else name)
    return titles


def differing_keys(entries: Sequence[Mapping[str, Any]], *, all_of: bool = False) -> list[str]:
    """Without `all_of`, a key that an entry lacks is no difference: packages have their own."""
    keys = dict.fromkeys(key for entry in entries for key in entry)
    return [k for k in keys if len({repr(e.get(k)) for e in entries if all_of or k in e}) > 1]


def _cell(value: Any) -> str | float:
    return value if type(value) in (int, float) else str(value)


def shown(cell: str | float) -> str:
    return f"{cell:.5g}" if isinstance(cell, float) else str(cell)


def as_csv(table: Table) -> str:
    """A spreadsheet takes text for a formula, a number or a date unless it starts with a letter."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        ["'" + c if isinstance(c, str) and c and not c[0].isalpha() else shown(c) for c in row]
        for row in table
    )
    return text.getvalue()


def as_markdown(table: Table) -> str:
    special = re.compile(r"[\\|`*<>\[\]&~$]|(?<!\w)_")
    header, *rows = (
        [special.sub(r"\\\g<0>", " ".join(shown(c).split())) for c in r] for r in table
    )
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def is_table(path: Path) -> bool:
    with path.open("rb") as file:
        return re.match(rb"(runs,|\| runs \| ).*\bseeds\b", file.readline(1 << 16)) is not None
