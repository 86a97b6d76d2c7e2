"""Hugging Face data sets, from the Hub or from a `save_to_disk` folder."""

import json
from pathlib import Path

from gencore.data.formats.arrow_tables import Tables
from gencore.data.formats.splits import SplitChoice, split_folders
from gencore.errors import UserError
from gencore.hub import require

_KIND = "Hugging Face data set"


def open_saved(root: Path, choice: SplitChoice) -> Tables | None:
    """Open what `save_to_disk` wrote, or return None if `root` is something else."""
    try:
        if (root / "dataset_dict.json").is_file():
            splits = json.loads((root / "dataset_dict.json").read_bytes())["splits"]
            split = choice.choose(splits)
            return _open({name: _saved_files(root / name) for name in splits}, split, choice)
        if not ((root / "state.json").is_file() and (root / "dataset_info.json").is_file()):
            return None
        if (root.parent / "dataset_dict.json").is_file():
            splits = json.loads((root.parent / "dataset_dict.json").read_bytes())["splits"]
            files = {name: _saved_files(root.parent / name) for name in {*splits, root.name}}
            return _open(files, choice.choose([root.name]), choice)
        source = _open({root.name: _saved_files(root)}, root.name, choice)
        source.split = choice.choose([root.name]) if split_folders([root.name]) else None
        return source
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{root} is a damaged {_KIND} ({error!r}). Save it again.") from error


def _saved_files(folder: Path) -> list[Path]:
    state = json.loads((folder / "state.json").read_bytes())
    return [folder / file["filename"] for file in state["_data_files"]]


def _open(files: dict[str, list[Path]], split: str, choice: SplitChoice) -> Tables:
    if not files[split]:
        raise UserError(f"The split {split} of {choice.name} is empty. Choose another.")
    related = [path for paths in files.values() for path in paths]
    source = Tables(_KIND, files[split], related, choice.options)
    source.split = split
    return source


def open_hub(address: str, choice: SplitChoice, absent: str | None = None) -> Tables:
    """Download `NAME[:CONFIG]`. `absent` opens the message if a mistyped path is as likely."""
    name, _, config = address.partition(":")
    if absent and not _is_on_hub(name):
        raise UserError(
            f"{absent} Nor was a Hugging Face data set of that name found. "
            f"Check the path, or write hf:{name} to insist on the Hub."
        )
    datasets = require("datasets", "datasets")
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
    return _open(files, choice.choose(files), choice)


def _is_on_hub(name: str) -> bool:
    """Whether the data set is cached, or the Hub knows it."""
    from huggingface_hub import constants, dataset_info

    if Path(constants.HF_HUB_CACHE, f"datasets--{name.replace('/', '--')}/snapshots").is_dir():
        return True
    try:
        return bool(dataset_info(name, timeout=5))
    except Exception:  # Offline, refused or unknown: all mean no.
        return False
