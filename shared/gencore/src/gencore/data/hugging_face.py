"""Hugging Face data sets, from the Hub or from a `save_to_disk` folder."""

import json
import threading
from pathlib import Path
from typing import Any

from gencore.data.listing import missing_library
from gencore.data.splits import Request, split_folders
from gencore.data.tables import Tables
from gencore.errors import UserError

_KIND = "Hugging Face data set"
_PATIENCE = 5.0


def open_saved(root: Path, request: Request) -> Tables | None:
    """Open what `save_to_disk` wrote, or return None if `root` is something else."""
    try:
        if (root / "dataset_dict.json").is_file():
            splits = json.loads((root / "dataset_dict.json").read_bytes())["splits"]
            split = request.choose(splits)
            return _open({name: _saved_files(root / name) for name in splits}, split, request)
        if not ((root / "state.json").is_file() and (root / "dataset_info.json").is_file()):
            return None
        if (root.parent / "dataset_dict.json").is_file():
            splits = json.loads((root.parent / "dataset_dict.json").read_bytes())["splits"]
            files = {name: _saved_files(root.parent / name) for name in {*splits, root.name}}
            return _open(files, request.choose([root.name]), request)
        source = _open({root.name: _saved_files(root)}, root.name, request)
        source.split = request.choose([root.name]) if split_folders([root.name]) else None
        return source
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{root} is a damaged {_KIND} ({error!r}). Save it again.") from error


def _saved_files(folder: Path) -> list[Path]:
    state = json.loads((folder / "state.json").read_bytes())
    return [folder / file["filename"] for file in state["_data_files"]]


def _open(files: dict[str, list[Path]], split: str, request: Request) -> Tables:
    if not files[split]:
        raise UserError(f"The split {split} of {request.name} is empty. Choose another.")
    related = [path for paths in files.values() for path in paths]
    source = Tables(_KIND, files[split], related, request.options)
    source.split = split
    return source


def open_hub(address: str, request: Request, absent: str | None = None) -> Tables:
    """Download `NAME[:CONFIG]`. `absent` opens the message if a mistyped path is as likely."""
    name, _, config = address.partition(":")
    if absent and not _is_on_hub(name):
        raise UserError(
            f"{absent} Nor was a Hugging Face data set of that name found. "
            f"Check the path, or write hf:{name} to insist on the Hub."
        )
    try:
        import datasets
    except ImportError:
        raise UserError(
            f"{absent or ''} {missing_library(f'a {_KIND}', 'datasets')}".strip()
        ) from None
    try:
        splits = datasets.load_dataset(name, config or None)
    except Exception as error:  # The library has no common base for its failures.
        reason = " ".join(str(error).split())[:400].rstrip(".")
        raise UserError(
            f"{absent or ''} The {_KIND} {name} cannot be loaded: {reason}. Check the name, the "
            "network and your login; choose a configuration as hf:NAME:CONFIG.".strip()
        ) from error
    files = {
        str(split): [Path(file["filename"]) for file in rows.cache_files]
        for split, rows in splits.items()
    }
    return _open(files, request.choose(files), request)


def _is_on_hub(name: str) -> bool:
    """Whether the data set is cached or the Hub knows it. Gives up after a few seconds."""
    try:
        from huggingface_hub import constants, dataset_info
    except ImportError:
        return False
    cached = Path(constants.HF_HUB_CACHE) / f"datasets--{name.replace('/', '--')}"
    if (cached / "snapshots").is_dir():
        return True
    answers: list[Any] = []

    def ask() -> None:
        try:
            answers.append(dataset_info(name, timeout=_PATIENCE))
        except Exception:  # Offline, refused or unknown: all mean no.
            return

    # In a thread, since looking up a host's name has no timeout.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_PATIENCE)
    return bool(answers)
