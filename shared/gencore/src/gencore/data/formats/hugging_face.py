"""Hugging Face datasets, from the Hub or from a `save_to_disk` folder."""

import json
from pathlib import Path

from gencore.data.formats.arrow_tables import list_rows
from gencore.data.formats.shard_patterns import expand_braces
from gencore.data.formats.shards import TARS, choose_shards, open_shards
from gencore.data.formats.splits import SplitChoice, split_word
from gencore.data.formats.tar_streamed import TarStreams
from gencore.data.source import Source
from gencore.errors import UserError
from gencore.hub import fetching, is_repository, require, split_revision

_KIND = "Hugging Face data set"


def open_saved(root: Path, choice: SplitChoice) -> Source | None:
    """Open what `save_to_disk` wrote, or return None if `root` is something else."""
    is_one = (root / "state.json").is_file() and (root / "dataset_info.json").is_file()
    top = root.parent if is_one else root
    if not ((has_splits := (top / "dataset_dict.json").is_file()) or is_one):
        return None
    # Not `load_from_disk`, which fails on a whole dataset if one of its splits is empty.
    try:
        names = json.loads((top / "dataset_dict.json").read_bytes())["splits"] if has_splits else []
        files = {name: _saved_files(top / name) for name in names + [root.name] * is_one}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{root} is a damaged {_KIND} ({error!r}). Save it again.") from error
    if has_splits:
        return _open(files, choice.choose([root.name] if is_one else files), choice)
    source = _open(files, root.name, choice)
    source.split = choice.choose([root.name]) if split_word(root.name) else None
    return source


def _saved_files(folder: Path) -> list[str]:
    state = json.loads((folder / "state.json").read_bytes())
    return [str(folder / file["filename"]) for file in state["_data_files"]]


def _open(files: dict[str, list[str]], split: str, choice: SplitChoice) -> Source:
    """The rows are read from the library's Arrow files, so that they decode as parquet's do."""
    if not files[split]:
        raise UserError(f"The split {split} of {choice.name} is empty. Choose another.")
    source = list_rows(_KIND, files[split], [p for paths in files.values() for p in paths], choice)
    source.split = source.split or split
    return source


def is_downloaded(name: str) -> bool:
    """Whether the Hub's cache holds this dataset, so that its bare name is no mistyped path."""
    from huggingface_hub import constants

    folder = f"datasets--{split_revision(name)[0].replace('/', '--')}"
    return is_repository(name) and Path(constants.HF_HUB_CACHE, folder, "snapshots").is_dir()


def open_hub(address: str, choice: SplitChoice) -> Source:
    """Download `NAME[@REVISION][:CONFIG]`."""
    repository, _, config = address.partition(":")
    name, revision = split_revision(repository)
    config, _, late_revision = config.partition("@")
    load = require("datasets", "datasets").load_dataset
    way_out = "Check the name, the network and your login; name a configuration as hf:NAME:CONFIG."
    with fetching(name, "dataset", way_out=way_out):
        splits = load(name, config or None, revision=revision or late_revision or None)
    files = {str(name): [file["filename"] for file in splits[name].cache_files] for name in splits}
    return _open(files, choice.choose(files), choice)


def open_hub_files(address: str, choice: SplitChoice) -> Source:
    """`hf://datasets/OWNER/NAME[@REVISION]/FILES`: tars are streamed, parquet is downloaded."""
    names, split = expand_braces(address), None
    with fetching(address, "dataset", way_out="Check the address and your login."):
        if "*" in address or not address.endswith((*TARS, ".parquet", "}")):
            shards = _find_shards(names, address)
            split, chosen = choose_shards(list(shards), choice, typed="*" in address)
            names = [shards[name] for name in chosen]
        paths = [_download(name) for name in names if name.endswith(".parquet")]
    source = (
        open_shards(paths, paths, choice) if paths else TarStreams(names, choice, address=address)
    )
    source.split = source.split or split
    return source


def _find_shards(places: list[str], address: str) -> dict[str, str]:
    """The addresses of the shards in folders or globs, by their paths in the repository."""
    from huggingface_hub import HfFileSystem

    hub = HfFileSystem()
    found = sorted(p for place in places for p in (hub.glob if "*" in place else hub.find)(place))
    for endings in (TARS, ".parquet"):
        if shards := [path for path in found if path.endswith(endings)]:
            return {path.split("/", 3)[3]: f"hf://{path}" for path in shards}
    raise UserError(f"{address} holds no .tar or .parquet files. Check the address.")


def _download(address: str) -> str:
    from huggingface_hub import HfFileSystem, hf_hub_download

    file = HfFileSystem().resolve_path(address)
    place = {"repo_type": file.repo_type, "revision": file.revision}
    return hf_hub_download(file.repo_id, file.path_in_repo, **place)
