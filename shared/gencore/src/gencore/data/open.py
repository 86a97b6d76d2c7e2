"""Telling the kinds of data apart, and opening them."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from gencore.data.cache.cache import Cache
from gencore.data.cache.manifest import is_cache
from gencore.data.formats import python_dataset
from gencore.data.formats.hugging_face import is_downloaded, open_hub, open_hub_files
from gencore.data.formats.local_paths import KINDS, open_file, open_files, open_folder
from gencore.data.formats.pairing import Pairing
from gencore.data.formats.selection import IndexedSelection, StreamSelection
from gencore.data.formats.shard_patterns import expand_braces, matching_files
from gencore.data.formats.splits import SplitChoice
from gencore.data.formats.table_files import listed
from gencore.data.formats.tar_streamed import TarStreams
from gencore.data.formats.torchvision_idx import open_torchvision
from gencore.data.source import IndexedSource, Source, StreamSource
from gencore.data.summary import announce
from gencore.errors import UserError
from gencore.hub import is_repository
from gencore.secrets import REMOTE, TOKEN_WITHHELD, WITHHELD, shown_address
from gencore.settings.data_options import DataOptions


def open_source(
    data: str,
    options: DataOptions = DataOptions(),  # noqa: B008 (frozen)
    *,
    need: Sequence[str] = ("image",),
    split: Literal["train", "held_out"] = "train",
    blank_captions: bool = False,
    quiet: bool = False,
) -> IndexedSource | StreamSource:
    """Open whatever `data` names: a path, a pattern, a URL, `pipe:`, `hf:` or `torchvision:`.

    `need` lists what every sample must have: "image", "caption", "label" or a member's name.
    `split` chooses where the data has splits, unless `options.split` names one.
    With `blank_captions`, data without any captions gives empty ones, and lacks the field.
    A summary of the data is printed, unless `quiet`.
    """
    data = os.fspath(data)
    if not data.strip():
        raise UserError(f"The data path is empty. Give {KINDS}.")
    if data.startswith(WITHHELD) or data.endswith(TOKEN_WITHHELD):
        raise UserError(
            f"The data's address was stored as {data}, since no file may hold a token, and a "
            "command is never run from one. Give the address again, with --data or --val-data."
        )
    local = os.path.expanduser(data.removeprefix("file://"))
    name = data if os.path.exists(local) else shown_address(data)
    choice = SplitChoice(name, options, split == "held_out")
    try:
        if is_cache(local):
            return Cache(local) if quiet else announce(Cache(local))
        paths = _local_paths(local, choice)
        list_anew = partial(options.lister or list_samples, local, paths, choice)
        source = listed(paths, choice, list_anew) if paths else list_anew()
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename or name}: {error.strerror or error}. "
            "Check that it is there and that you may read it."
        ) from error
    source.inventory = source.inventory or choice.inventory
    if options.table and source.kind not in ("image folder", "archive of images"):
        raise UserError(f"--source.table describes a folder of images, not {source.kind}.")
    if isinstance(source, TarStreams):
        if options.max_samples is not None:
            raise UserError(
                f"--source.max-samples cannot choose from {name}, which is read as a stream. "
                "Name fewer shards instead."
            )
        source.probe(need)
    folder = options.condition_data
    conditions = _open_conditions(folder, source, local) if folder else None
    pairing = Pairing(source, options, conditions) if options.is_paired else None
    select = StreamSelection if isinstance(source, TarStreams) else IndexedSelection
    selection = select(source, name, options, need, blank_captions, pairing)
    return selection if quiet else announce(selection)


def _open_conditions(name: str, pictures: Source, place: str) -> Source:
    """Of the same split as the `pictures`, which are at `place`."""
    if Path(name).expanduser().resolve().is_relative_to(Path(place).resolve()):
        raise UserError(f"--condition-data {name} lies in --data. Give each a folder of its own.")
    options = DataOptions(plain_images=True)
    conditions = open_source(name, options, quiet=True)
    if None in (conditions.split, pictures.split) or conditions.split == pictures.split:
        return conditions
    return open_source(name, replace(options, split=pictures.split), quiet=True)


def _local_paths(data: str, choice: SplitChoice) -> list[str]:
    """The file or folder that `data` is, or the files that it matches; none for an address."""
    if os.path.exists(data):
        return [os.path.abspath(data)]
    if re.match(r"hf:|pipe:|torchvision:|\w+://", data) or not re.search(r"[{}*?\[]|::", data):
        return []
    if paths := matching_files(data, choice.inventory):
        return paths
    raise UserError(f"No file matches {data}. Check the folder and the pattern's digits.")


def list_samples(data: str, paths: list[str], choice: SplitChoice) -> Source:
    """What `data` holds. `paths` are the local files or the folder that it names."""
    if data == python_dataset.NAME:
        return python_dataset.open_dataset(choice)
    if os.path.exists(data):
        return (open_folder if os.path.isdir(data) else open_file)(Path(paths[0]), choice)
    if paths:
        return open_files(paths, choice)
    if re.match(r"hf://([^/]+/){3}.", data):
        return open_hub_files(data, choice)
    if data.startswith("hf:"):
        return open_hub(re.sub(r"^hf:(//datasets/)?", "", data).rstrip("/"), choice)
    if data.startswith(REMOTE):
        return TarStreams(expand_braces(data), choice, address=data)
    if data.startswith("torchvision:"):
        return open_torchvision(data.removeprefix("torchvision:"), choice)
    if re.match(r"\w+://", data):
        raise UserError(
            f"{choice.name} cannot be opened directly. Give a command that prints each shard, "
            "such as 'pipe:aws s3 cp s3://bucket/{000..099}.tar -'."
        )
    if is_downloaded(data):
        return open_hub(data, choice)
    hub = f"hf:{data} for the Hub's dataset" if is_repository(data) else "hf:NAME"
    raise UserError(
        f"{data} does not exist (looked for {os.path.abspath(data)}). "
        f"Give {KINDS}, a URL, torchvision:NAME or {hub}."
    )
