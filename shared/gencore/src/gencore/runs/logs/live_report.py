"""Keeping a run's report.html fresh, without holding up the training."""

import math
import time
from collections.abc import Mapping
from pathlib import Path

from gencore.console import warn
from gencore.errors import UserError
from gencore.run_folder import REPORT_NAME
from gencore.runs.history import History, note_skipped
from gencore.runs.logs.report import REFRESH_SECONDS, is_live, is_report, write_report
from gencore.runs.logs.verdict import verdict


class LiveReport:
    def __init__(self, folder: Path, *, enabled: bool) -> None:
        self._folder, self._enabled = folder, enabled
        self._next = -math.inf
        self.verdict = ""
        """What the held-out loss says of the run, as of the last page."""

    def close(self, skipped: Mapping[str, str]) -> None:
        self.refresh(skipped, last=True)
        self._enabled = False

    def refresh(self, skipped: Mapping[str, str] | None = None, *, last: bool = False) -> None:
        """Rewrite the page if it is time. Without `skipped`, the job has yet to take a step."""
        start = time.monotonic()
        if not self._enabled or (start < self._next and not last):
            return
        try:
            note_skipped(self._folder, skipped or {})
            history = History.read(self._folder, quiet=True, thinned=True)
            self.verdict = verdict(history)
            write_report([history], self._folder / REPORT_NAME, live=not last)
        except (OSError, UserError) as error:
            warn(f"could not write {REPORT_NAME}: {getattr(error, 'strerror', error)}.")
        if skipped is not None:
            # Spend at most 1% of the time on it, however long the log.
            self._next = start + max(REFRESH_SECONDS, 100 * (time.monotonic() - start))


def update_report(folder: Path) -> None:
    """From outside the training job, after a new evaluation. Someone else's file stays."""
    path = folder / REPORT_NAME
    if not path.exists() or is_report(path):
        history = History.read(folder, quiet=True, thinned=True)
        write_report([history], path, live=path.exists() and is_live(path))
