"""What a run tells: a line per log step in metrics.jsonl, on the terminal and in dashboards."""

import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from gencore.command import to_json
from gencore.console import say
from gencore.picture_files import SHAREABLE
from gencore.pictures import grid, save_picture, to_picture
from gencore.processes import World
from gencore.run_folder import METRICS_NAME
from gencore.runs.history import end_of_step
from gencore.runs.logs.dashboards import Dashboards, Table
from gencore.settings import RunConfig


class Log:
    """Gathers values between log steps. Every rank calls it alike; the main one writes."""

    def __init__(self, folder: Path, config: RunConfig, world: World, done: int) -> None:
        self._folder, self._config, self._world = folder, config, world
        self._shares_data = config.share_data or config.data is None  # the demo's is nobody's
        self._sums: dict[str, tuple[Tensor, int]] = {}
        self._exponents: set[str] = set()
        self._latest: dict[str, float] = {}
        self.step_scores: dict[str, Any] = {}
        self._has_news = False
        self._last_line, self._last_step = done, config.max_steps
        self._window_start = self._last_record = time.perf_counter()
        tells = world.is_main and not config.dry_run
        self._dashboards = Dashboards(folder, config, done, enabled=tells)
        redraws_lines = sys.stderr.isatty() or "ipykernel" in sys.modules  # as notebooks do
        self._bar = tqdm(
            total=config.max_steps,
            initial=done,
            unit="step",
            dynamic_ncols=True,
            disable=not (tells and redraws_lines and done < config.max_steps),
        )
        if world.is_main:  # later steps are about to be taken again, and none may stand twice
            (path := folder / METRICS_NAME).touch()
            os.truncate(path, end_of_step(path, done))

    def record(self, **values: Tensor | float) -> None:
        """Tensors are averaged over calls and ranks, without a sync. The last number counts."""
        for name, value in values.items():
            if isinstance(value, Tensor):
                total, count = self._sums.get(name, (0, 0))
                self._sums[name] = (value.detach().float() + total, count + 1)
            else:
                self._latest[name] = value
        self._last_record = time.perf_counter()

    def record_exp(self, **values: Tensor) -> None:
        """Logged as e to the power of their mean, as a perplexity is."""
        self._exponents.update(values)
        self.record(**values)

    def scores(self, scores: Mapping[str, Any], *, quietly: bool = False) -> None:
        """Add an evaluation's results to this step's line, which is then written in any case.

        Scores that come `quietly` reach the terminal only on a step that is shown anyway.
        """
        self.step_scores |= scores
        self._has_news |= not quietly

    def move_end(self, last_step: int) -> None:
        self._bar.total = self._last_step = last_step

    def picture(
        self, step: int, picture: Image.Image, name: str = "samples", *, has_data: bool = False
    ) -> None:
        """One that `has_data`, real pictures or captions, is only a file without `--share-data`."""
        if self._world.is_main:
            path = self._folder / "samples" / f"step-{step:08d}-{name}.png"
            picture.info[SHAREABLE] = "" if has_data else "yes"
            save_picture(picture, path)
            if self._shares_data or not has_data:
                self._dashboards.each(lambda board: board.picture(step, name, path))

    def table(
        self,
        step: int,
        name: str,
        captions: Sequence[str],
        columns: Mapping[str, Tensor],
        *,
        has_data: bool = True,
    ) -> None:
        """A row for each caption, with an image from each (B, C, H, W) column beside it."""
        if not self._world.is_main:
            return
        rows = torch.stack([images.cpu() for images in columns.values()], dim=1)
        picture = grid(
            rows.flatten(0, 1),
            columns=len(columns),
            row_labels=captions,
            column_labels=list(columns),
        )
        self.picture(step, picture, name, has_data=has_data)
        if self._shares_data or not has_data:
            cells: Table = [
                {"caption": caption, **dict(zip(columns, map(to_picture, row), strict=True))}
                for caption, row in zip(captions, rows, strict=True)
            ]
            self._dashboards.each(lambda board: board.table(step, f"{name}_table", cells))

    def end_step(self, step: int, *, write: bool) -> bool:
        """Advance the clock and the bar. Returns whether a line should be written now."""
        # What followed the last record was sampling or evaluation, not training.
        now = time.perf_counter()
        self._window_start += now - self._last_record
        self._last_record = now
        self._bar.update(step - self._bar.n)
        return write or bool(self.step_scores) or step % self._config.log_every == 0

    def write(self, step: int, counts: Mapping[str, int], flops: int = 0) -> None:
        """`flops` is this rank's arithmetic since the last line."""
        means = self._means()
        now = time.perf_counter()
        steps_per_s = (step - self._last_line) / max(now - self._window_start, 1e-9)
        speed = {"samples_per_s": round(steps_per_s * self._config.global_batch_size, 2)}
        if flops and self._world.peak_flops:
            flops_per_s = flops / (step - self._last_line) * steps_per_s
            speed["mfu"] = round(flops_per_s / self._world.peak_flops, 4)
        row = {"step": step, **means, **self._latest, **speed, **counts, **self.step_scores}
        if self._world.is_main:
            with (self._folder / METRICS_NAME).open("a") as file:
                file.write(to_json(row) + "\n")
            is_due = step % self._config.log_every == 0 or step == self._last_step
            if is_due or self._has_news or not self.step_scores:
                self._show(row, (self._last_step - step) / steps_per_s)
            self._dashboards.each(lambda board: board.row(row))
        self._sums, self._latest, self.step_scores, self._has_news = {}, {}, {}, False
        self._last_line, self._window_start, self._last_record = step, now, now

    def unwritten(self) -> list[Any]:
        """What each rank has gathered for the next line, for a checkpoint. Collective."""
        sums = {name: (float(total), count) for name, (total, count) in self._sums.items()}
        seconds = time.perf_counter() - self._window_start
        return self._world.gather(
            [sums, self._latest, [*self._exponents], self._last_line, seconds]
        )

    def go_on_with(self, unwritten: Sequence[Any]) -> None:
        """Makes the next line the one that a run without a stop would write."""
        own = unwritten[self._world.rank % len(unwritten)]
        sums, self._latest, exponents, self._last_line, seconds = own
        for name, (total, count) in sums.items():
            self._sums[name] = (torch.tensor(total, device=self._world.device), count)
        self._exponents, self._window_start = {*exponents}, self._window_start - seconds

    def close(self, *, failed: bool) -> None:
        self._bar.close()
        self._dashboards.close(failed=failed)

    def _means(self) -> dict[str, float]:
        if not self._sums:
            return {}
        local = torch.stack([total / count for total, count in self._sums.values()])
        means = self._world.sum(local) / self._world.size
        return {
            name: float(mean.double().exp() if name in self._exponents else mean)
            for name, mean in zip(self._sums, means, strict=True)
        }

    def _show(self, row: Mapping[str, Any], seconds_left: float) -> None:
        step, speed = row["step"], f"{row['samples_per_s']:,.1f} samples/s"
        loss = _pairs({name: row[name] for name in ("loss", "lr") if name in row})
        if self._bar.disable:
            left = tqdm.format_interval(seconds_left)
            say(f"step {step}/{self._last_step}  {loss}  {speed}  {left} left")
        else:
            self._bar.set_postfix_str(f"{loss}  {speed}", refresh=False)
        if self.step_scores:
            say(f"step {step}  {_pairs(self.step_scores)}")


def _pairs(values: Mapping[str, Any]) -> str:
    return "  ".join(
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in values.items()
    )
