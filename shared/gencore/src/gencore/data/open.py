"""Telling the kinds of data apart, and opening them."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from gencore.data.cache import Cache, is_cache
from gencore.data.formats.arrow_tables import Tables
from gencore.data.formats.coco import open_coco
from gencore.data.formats.file_lists import (
    digest,
    entries,
    extension,
    is_image,
    list_names,
    subfolders,
    walk,
)
from gencore.data.formats.hugging_face import open_hub, open_saved
from gencore.data.formats.image_folder import ImageFolder
from gencore.data.formats.metadata_tables import METADATA_NAMES
from gencore.data.formats.selection import IndexedSelection, StreamSelection
from gencore.data.formats.shard_patterns import expand_braces, matching_files
from gencore.data.formats.splits import SplitChoice, split_folders
from gencore.data.formats.torchvision_idx import open_idx, open_torchvision
from gencore.data.formats.transports import REMOTE, WITHHELD
from gencore.data.source import IndexedSource, StreamSource
from gencore.errors import UserError
from gencore.hub import is_repository
from gencore.settings.data_options import DataOptions

# Past these, indexing would hold up the start by minutes, so local shards are streamed.
MAX_INDEXED_SHARDS = 4096
MAX_INDEXED_BYTES = 32 << 30
_TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_KINDS = "a folder of images, WebDataset shards (.tar), parquet files or COCO's layout"

AnySource = IndexedSource | StreamSource


def open_source(
    data: str,
    options: DataOptions = DataOptions(),  # noqa: B008 (frozen)
    *,
    need: Sequence[str] = ("image",),
    split: Literal["train", "held_out"] = "train",
) -> IndexedSource | StreamSource:
    """Open whatever `data` names: a path, a pattern, a URL, `pipe:`, `hf:` or `torchvision:`.

    `need` lists what every sample must have: "image", "caption", "label" or a member's name.
    `split` chooses where the data has splits, unless `options.split` names one.
    """
    data = os.fspath(data)
    if not data.strip():
        raise UserError(f"The data path is empty. Give {_KINDS}.")
    if data == WITHHELD:
        raise UserError(
            "This model's data came from a command (pipe:), and a command is never run from a "
            "model's files. Name the data with --data."
        )
    local = os.path.expanduser(data.removeprefix("file://"))
    try:
        if os.path.exists(local) and is_cache(Path(local)):
            return Cache(Path(local))
        source = _open(local, SplitChoice(data, options, split == "held_out"))
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename or data}: {error.strerror or error}. "
            "Check that it is there and that you may read it."
        ) from error
    if options.split and source.split is None:
        raise UserError(f"{data} has no splits. Leave out --source.split.")
    if isinstance(source, IndexedSource):
        return IndexedSelection(source, data, options, need)

    from gencore.data.formats.tar_streamed import TarStreams

    assert isinstance(source, TarStreams)
    if options.max_samples is not None:
        raise UserError(
            f"--source.max-samples cannot choose from {data}, which is read as a stream. "
            "Name fewer shards instead."
        )
    source.probe(data, need)
    return StreamSelection(source, data, options, need)


def _open(data: str, choice: SplitChoice) -> AnySource:
    if os.path.exists(data):
        path = Path(os.path.abspath(data))
        return _open_folder(path, choice) if path.is_dir() else _open_file(path, choice)
    if data.startswith(REMOTE):
        # A query string may hold a signature that is renewed between runs.
        fingerprint = digest([re.sub(r"\?\S*", "", data)])
        return _open_streams(expand_braces(data), choice, fingerprint)
    if data.startswith("hf:"):
        return open_hub(re.sub(r"^hf:(//datasets/)?", "", data), choice)
    if data.startswith("torchvision:"):
        return open_torchvision(data.removeprefix("torchvision:"), choice)
    if re.match(r"\w+://", data):
        raise UserError(
            f"{data} cannot be opened directly. Give a command that prints each shard, "
            "such as 'pipe:aws s3 cp s3://bucket/{000..099}.tar -'."
        )
    if re.search(r"[{}*?\[]|::", data):
        files = matching_files(data)
        if not files:
            raise UserError(f"No file matches {data}. Check the folder and the pattern's digits.")
        return _open_files(files, choice)
    absent = f"{data} does not exist (looked for {os.path.abspath(data)})."
    if is_repository(data):
        return open_hub(data, choice, absent=absent)
    raise UserError(f"{absent} Give {_KINDS}, a URL, hf:NAME or torchvision:NAME.")


def _open_file(path: Path, choice: SplitChoice) -> AnySource:
    if path.name.lower() in METADATA_NAMES:
        return _open_folder(path.parent, choice)
    if (coco := open_coco(path, choice)) is not None:
        return coco
    return _open_files({str(path): path.stat().st_size}, choice)


def _open_folder(root: Path, choice: SplitChoice) -> AnySource:
    for recognise in (open_saved, open_coco, open_idx):
        if (known := recognise(root, choice)) is not None:
            return known
    inside = entries(root)
    folders = [entry.name for entry in inside if entry.is_dir()]
    has_own = any(_is_data(entry.name) for entry in inside)
    if (splits := split_folders(folders)) and (len(splits) > 1 or not has_own):
        return _open_split(root / choice.choose(splits), splits, choice)
    if split_folders([root.name]):
        splits = split_folders(subfolders(root.parent)) or [root.name]
        return _open_split(root.with_name(choice.choose([root.name])), splits, choice)
    if len(folders) == 1 and not has_own and not (root / folders[0]).is_symlink():
        return _open_folder(root / folders[0], choice)  # As unpacking an archive leaves it.
    return _open_contents(root, [], choice)


def _is_data(name: str) -> bool:
    return is_image(name) or name.lower().endswith((*_TARS, ".parquet", *METADATA_NAMES))


def _open_split(folder: Path, splits: Sequence[str], choice: SplitChoice) -> AnySource:
    source = open_saved(folder, choice)
    if source is not None:
        return source
    contents = _open_contents(folder, [folder.with_name(name) for name in splits], choice)
    contents.split = folder.name
    return contents


def _open_contents(root: Path, splits: Sequence[Path], choice: SplitChoice) -> AnySource:
    files = walk(root)
    images = sum(map(is_image, files))
    shards = [name for name in files if name.lower().endswith(_TARS)] or [
        name
        for name in files
        # img2dataset leaves a table without images beside each folder of files.
        if extension(name) == "parquet" and not (root / name).with_suffix("").is_dir()
    ]
    # Shards may have a few pictures beside them, and pictures the archive that they came in.
    if shards and images < 3 * len(shards):
        return _open_files({str(root / n): files[n] for n in shards}, choice, root, splits)
    if not images:
        found = list_names({f".{extension(name)} files" for name in files if "." in name})
        raise UserError(f"{root} holds no images or shards (found: {found}). Give {_KINDS}.")
    return ImageFolder(root, files, choice.options, splits)


def _open_files(
    files: Mapping[str, int],
    choice: SplitChoice,
    root: Path | None = None,
    splits: Sequence[Path] = (),
) -> AnySource:
    tars = [path for path in files if path.lower().endswith(_TARS)]
    paths = tars or [path for path in files if extension(path) == "parquet"]
    if not paths:
        first = next(iter(files))
        way_out = "Unpack it first." if extension(first) == "zip" else f"Give {_KINDS}."
        raise UserError(f"{first} is not a .tar or .parquet file. {way_out}")
    split, chosen = None, paths
    if not splits:
        names = [p.removeprefix(str(root)) if root else os.path.basename(p) for p in paths]
        split, positions = choice.choose_files(names)
        chosen = [paths[position] for position in positions]
    if tars:
        source = _open_tars({path: files[path] for path in chosen}, choice)
    else:
        related = [split / n for split in splits for n in walk(split) if extension(n) == "parquet"]
        source = Tables(
            "parquet", [*map(Path, chosen)], related or [*map(Path, paths)], choice.options
        )
    source.split = split
    return source


def _open_tars(files: Mapping[str, int], choice: SplitChoice) -> AnySource:
    small = len(files) <= MAX_INDEXED_SHARDS and sum(files.values()) <= MAX_INDEXED_BYTES
    if small and not any(map(_is_compressed, files)):
        from gencore.data.formats.tar_indexed import TarShards  # webdataset imports torch

        return TarShards([*map(Path, files)], choice.options)
    fingerprint = digest((os.path.basename(path), size) for path, size in files.items())
    return _open_streams(list(files), choice, fingerprint)


def _is_compressed(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(6).startswith((b"\x1f\x8b", b"BZh9", b"\xfd7zXZ"))


def _open_streams(shards: list[str], choice: SplitChoice, fingerprint: str) -> StreamSource:
    from gencore.data.formats.tar_streamed import TarStreams

    return TarStreams(shards, choice.options, fingerprint)
