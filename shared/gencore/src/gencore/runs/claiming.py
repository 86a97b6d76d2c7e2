"""Taking a folder for a run: it must be free, and hold that run's files or none of their names."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path

from gencore.errors import UserError
from gencore.locks import LOCK_NAME, folder_lock
from gencore.run_folder import CONFIG_NAME, FOLDERS, MODEL_NAME, WRITTEN, WRITTEN_BY_STEP, is_run
from gencore.runs.checkpoints.rotation import newest_whole
from gencore.runs.history import SPEEDS, History
from gencore.settings import RunConfig, read_yaml


def claim(folder: Path, config: RunConfig, exits: ExitStack) -> str | None:
    """Locks the folder until `exits` closes. Returns the name of the checkpoint to resume."""
    if config.dry_run:
        _require_writable(folder)
    else:
        if not folder.exists():
            exits.callback(_remove_if_unused, folder)
        exits.enter_context(folder_lock(folder))
    _require_reachable(folder)
    checkpoint = newest_whole(folder / "checkpoints")
    if checkpoint is None:
        _require_unused(folder, config.PACKAGE)
    return checkpoint.name if checkpoint else None


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())


def _require_writable(folder: Path) -> None:
    """For a dry run, which finds out without writing."""
    place = nearest_existing(folder)
    if not (place.is_dir() and os.access(place, os.W_OK | os.X_OK)):
        raise UserError(f"Cannot write a run in {place}. Choose another --run-dir.")


def _require_reachable(folder: Path) -> None:
    for name in FOLDERS:
        if (folder / name).is_symlink() and not (folder / name).exists():
            raise UserError(
                f"{folder / name} is a link to {os.readlink(folder / name)}, which is not there. "
                "Mount its disk, or mend the link."
            )


def _require_unused(folder: Path, package: str) -> None:
    """Refuse a folder without checkpoints in which a new run would overwrite someone's files."""
    if (folder / MODEL_NAME).exists():
        raise UserError(
            f"{folder} holds a finished model but no checkpoint to resume. Choose another "
            f"--run-dir, with --init-from {folder} to train that model further."
        )
    present = [path for name in (*WRITTEN, *WRITTEN_BY_STEP) for path in folder.glob(name)]
    if present and not _was_started_by(folder, package):
        raise UserError(
            f"{folder} holds a {present[0].relative_to(folder)} that is not from a {package} run. "
            "Move it, or choose another --run-dir."
        )
    # A second save begins only when the first is whole, so no kill explains such a log.
    run = History.read(folder, quiet=True, thinned=True) if is_run(folder) else None
    steps = [step for step, _ in run.series.get(SPEEDS[0], ())] if run else []
    if run and steps and steps[-1] - steps[0] > 2 * run.settings["save_every"]:
        raise UserError(
            f"{folder} has trained to step {run.step}, but {folder / 'checkpoints'} holds no "
            "checkpoint. Mount its disk or restore it. To start anew, choose another --run-dir."
        )


def _was_started_by(folder: Path, package: str) -> bool:
    try:
        return package in read_yaml(folder / CONFIG_NAME)["versions"]
    except (UserError, KeyError, TypeError):
        return False


def _remove_if_unused(folder: Path) -> None:
    """Bad input should not leave an empty run behind."""
    with suppress(OSError):
        if [path.name for path in folder.iterdir()] == [LOCK_NAME]:
            (folder / LOCK_NAME).unlink()
            folder.rmdir()
