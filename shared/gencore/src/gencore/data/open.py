"""Telling the kinds of data apart, and opening them."""

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from gencore.data.cache import Cache, is_cache
from gencore.data.formats import python_dataset
from gencore.data.formats.addresses import REMOTE, shown_address
from gencore.data.formats.hugging_face import open_hub, open_hub_files
from gencore.data.formats.index import indexed
from gencore.data.formats.local_paths import KINDS, AnySource, open_file, open_files, open_folder
from gencore.data.formats.selection import IndexedSelection, StreamSelection
from gencore.data.formats.shard_patterns import expand_braces, matching_files
from gencore.data.formats.splits import (
    SplitChoice,
)
from gencore.data.formats.tar_streamed import TarStreams, open_remote
from gencore.data.formats.torchvision_idx import open_torchvision
from gencore.data.source import IndexedSource, StreamSource
from gencore.data.summary import announce
from gencore.errors import UserError
from gencore.hub import is_repository
from gencore.secrets import WITHHELD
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
    source = _select(os.fspath(data), options, need, split == "held_out", blank_captions)
    return source if quiet else announce(source)


def _select(
    data: str, options: DataOptions, need: Sequence[str], held_out: bool, blank_captions: bool
) -> AnySource:
    if not data.strip():
        raise UserError(f"The data path is empty. Give {KINDS}.")
    if data.startswith(WITHHELD):
        raise UserError(
            "This model's data came from a command (pipe:), and a command is never run from a "
            "model's files. Name the data itself, as with --data."
        )
    local = os.path.expanduser(data.removeprefix("file://"))
    name = data if os.path.exists(local) else shown_address(data)
    choice = SplitChoice(name, options, held_out)
    try:
        if is_cache(local):
            return Cache(Path(local))
        source = _open(local, choice)
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename or name}: {error.strerror or error}. "
            "Check that it is there and that you may read it."
        ) from error
    source.inventory = source.inventory or choice.inventory
    if options.table and source.kind not in ("image folder", "archive of images"):
        raise UserError(f"--source.table describes a folder of images, not {source.kind}.")
    if isinstance(source, IndexedSource):
        return IndexedSelection(source, name, options, need, blank_captions)
    assert isinstance(source, TarStreams)
    if options.max_samples is not None:
        raise UserError(
            f"--source.max-samples cannot choose from {name}, which is read as a stream. "
            "Name fewer shards instead."
        )
    source.probe(need)
    return StreamSelection(source, name, options, need, blank_captions)


def _open(data: str, choice: SplitChoice) -> AnySource:
    if data == python_dataset.NAME:
        return python_dataset.open_dataset(choice)
    if os.path.exists(data):
        path = Path(os.path.abspath(data))
        open_path = open_folder if path.is_dir() else open_file
        return indexed([str(path)], choice, partial(open_path, path, choice))
    if re.match(r"hf://([^/]+/){3}.", data):
        return open_hub_files(data, choice)
    if data.startswith("hf:"):
        return open_hub(re.sub(r"^hf:(//datasets/)?", "", data).rstrip("/"), choice)
    if data.startswith(REMOTE):
        return open_remote(data, expand_braces(data), choice)
    if data.startswith("torchvision:"):
        return open_torchvision(data.removeprefix("torchvision:"), choice)
    if re.match(r"\w+://", data):
        raise UserError(
            f"{choice.name} cannot be opened directly. Give a command that prints each shard, "
            "such as 'pipe:aws s3 cp s3://bucket/{000..099}.tar -'."
        )
    if re.search(r"[{}*?\[]|::", data):
        paths = matching_files(data, choice.inventory)
        if not paths:
            raise UserError(f"No file matches {data}. Check the folder and the pattern's digits.")
        key = [*paths, *choice.inventory.notes]  # The index keeps the note on missing files.
        return indexed(key, choice, partial(open_files, paths, choice))
    absent = f"{data} does not exist (looked for {os.path.abspath(data)})."
    if is_repository(data):
        return open_hub(data, choice, absent=absent)
    raise UserError(f"{absent} Give {KINDS}, a URL, hf:NAME or torchvision:NAME.")
