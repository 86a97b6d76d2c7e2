"""Telling the kinds of data apart, and opening them."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from gencore.data.cache import Cache, is_cache
from gencore.data.formats import reader_1
from gencore.data.formats.class_folders import REPEAT_COUNT, folder_of
from gencore.data.formats.coco import open_coco
from gencore.data.formats.file_lists import entries, extension, is_image, list_names, run_files
from gencore.data.formats.file_trees import Archive, FileTree, Folder
from gencore.data.formats.hugging_face import open_hub, open_hub_files, open_saved
from gencore.data.formats.image_folder import open_images
from gencore.data.formats.index import indexed
from gencore.data.formats.metadata_tables import METADATA_NAMES, TABLE_SUFFIXES
from gencore.data.formats.selection import IndexedSelection, StreamSelection
from gencore.data.formats.shard_patterns import expand_braces, matching_files
from gencore.data.formats.shards import TARS, choose_shards, open_shards, require_one_configuration
from gencore.data.formats.splits import (
    SplitChoice,
    locate_splits,
    may_be_split,
    split_folders,
    split_word,
    splits_among,
)
from gencore.data.formats.tar_streamed import TarStreams, open_remote
from gencore.data.formats.torchvision_idx import open_idx, open_torchvision
from gencore.data.formats.transports import REMOTE, shown_address
from gencore.data.inventory import is_clutter
from gencore.data.source import IndexedSource, StreamSource
from gencore.errors import UserError
from gencore.files import decode_text
from gencore.hub import is_repository
from gencore.secrets import WITHHELD
from gencore.settings.data_options import DataOptions

_KINDS = "a folder or zip of images, WebDataset shards (.tar), parquet files or COCO's layout"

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
    if data.startswith(WITHHELD):
        raise UserError(
            "This model's data came from a command (pipe:), and a command is never run from a "
            "model's files. Name the data with --data."
        )
    local = os.path.expanduser(data.removeprefix("file://"))
    name = data if os.path.exists(local) else shown_address(data)
    choice = SplitChoice(name, options, split == "held_out")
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
        return IndexedSelection(source, name, options, need)
    assert isinstance(source, TarStreams)
    if options.max_samples is not None:
        raise UserError(
            f"--source.max-samples cannot choose from {name}, which is read as a stream. "
            "Name fewer shards instead."
        )
    source.probe(need)
    return StreamSelection(source, name, options, need)


def _open(data: str, choice: SplitChoice) -> AnySource:
    if os.path.exists(data):
        path = Path(os.path.abspath(data))
        open_path = _open_folder if path.is_dir() else _open_file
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
        return indexed(
            [*paths, *choice.inventory.notes], choice, partial(_open_files, paths, choice)
        )
    absent = f"{data} does not exist (looked for {os.path.abspath(data)})."
    if is_repository(data):
        return open_hub(data, choice, absent=absent)
    raise UserError(f"{absent} Give {_KINDS}, a URL, hf:NAME or torchvision:NAME.")


def _open_file(path: Path, choice: SplitChoice) -> AnySource:
    choice.inventory.watch(path)
    if path.name.lower() in METADATA_NAMES[: 3 if choice.options.reader == 1 else None]:
        return _open_folder(path.parent, choice)
    if (coco := open_coco(path, choice)) is not None:
        return coco
    if extension(path.name) == "zip":
        archive = Archive.of_zip(path)
        return _open_listing(archive, archive.list(), choice)
    if extension(path.name) in TABLE_SUFFIXES and extension(path.name) != "parquet":
        options = replace(choice.options, table=str(path))
        return _open_folder(path.parent, replace(choice, options=options))
    return _open_files([str(path)], choice)


def _open_files(paths: Sequence[str], choice: SplitChoice) -> AnySource:
    """Shards that the user named."""
    tars = [path for path in paths if path.lower().endswith(TARS)]
    shards = tars or [path for path in paths if extension(path) == "parquet"]
    if not shards:
        raise UserError(f"{paths[0]} is not a .tar or .parquet file. Give {_KINDS}.")
    if choice.options.reader == 1:
        return reader_1.open_files(shards, None, choice)
    root = os.path.commonpath([os.path.dirname(path) for path in paths])
    names = {os.path.relpath(path, root): path for path in shards}
    choice.inventory.note_unread(os.path.relpath(path, root) for path in _beside(paths, shards))
    split, chosen = choose_shards(list(names), choice, typed=True)
    source = open_shards([names[name] for name in chosen], shards, choice)
    source.split = source.split or split
    return source


def _beside(files: Sequence[str], shards: Sequence[str]) -> list[str]:
    """The other files, but for the table that img2dataset leaves beside each tar."""
    known = {*shards, *(shard.removesuffix(".tar") + ".parquet" for shard in shards)}
    return [name for name in files if name not in known]


def _recognise(root: Path, choice: SplitChoice) -> AnySource | None:
    """The layouts that certain files give away."""
    choice.inventory.watch(root)
    found = (recognise(root, choice) for recognise in (open_saved, open_coco, open_idx))
    return next((source for source in found if source is not None), None)


def _open_folder(root: Path, choice: SplitChoice) -> AnySource:
    if choice.options.reader == 1:
        return reader_1.open_folder(root, choice, partial(_recognise, choice=choice))
    if (known := _recognise(root, choice)) is not None:
        return known
    inside = [entry for entry in entries(root) if not is_clutter(entry.name)]
    folders = [entry.name for entry in inside if entry.is_dir() and not run_files(entry.path)]
    splits = split_folders(folders)
    if any((root / name / "state.json").is_file() for name in splits):  # each from save_to_disk
        return _open_folder(root / choice.choose(splits), choice)
    siblings = _sibling_splits(root)
    is_alone = len(folders) == 1 and all(e.is_dir(follow_symlinks=False) for e in inside)
    if is_alone and not (splits or siblings or REPEAT_COUNT.match(folders[0])):
        return _open_folder(root / folders[0], choice)  # As unpacking an archive leaves it.
    files = Folder(root).list(choice.inventory)
    if not siblings or len(splits_among(files)) > 1:
        return _open_listing(Folder(root), files, choice)
    # The other splits, and the tables above them, may have classes that this one lacks.
    tree, files = Folder(root.parent), [f"{root.name}/{name}" for name in files]
    choice.inventory.watch(root.parent)
    with suppress(OSError):
        files += [
            e.name
            for e in entries(root.parent)
            if extension(e.name) in TABLE_SUFFIXES and e.is_file()
        ]
        for name in sorted(siblings - {root.name}):
            files += tree.list(choice.inventory, name)
    return _open_listing(tree, files, choice, only=root.name)


def _sibling_splits(root: Path) -> set[str]:
    """The splits of which `root` is one; empty if it is none."""
    names: list[str] = []
    if may_be_split(root.name):
        with suppress(OSError):
            names = [entry.name for entry in entries(root.parent) if entry.is_dir()]
    splits = set(split_folders(names))
    return splits if root.name in splits else {root.name} if split_word(root.name) else set()


def _open_listing(
    tree: FileTree, files: list[str], choice: SplitChoice, only: str = ""
) -> AnySource:
    """Open all `files` as images or as shards. `only` is the split's folder that the user named."""
    images = list(filter(is_image, files))
    # img2dataset leaves a table without images beside each folder of files.
    beside = {
        f"{folder}.parquet" for folder in set(map(folder_of, images)) if folder[-1:].isdigit()
    }
    files = [name for name in files if name not in beside]
    shards = [name for name in files if name.lower().endswith(TARS)] or [
        name
        for name in files
        if extension(name) == "parquet" and not (images and name.lower().endswith(METADATA_NAMES))
    ]
    if "README.md" in files and not only:
        _require_one_named_configuration(tree, [*images, *shards], choice)
    own = [name for name in files if name.startswith(f"{only}/")] if only else files
    candidates = {*own}
    if images and shards and not only and len(splits_among([*images, *shards])) > 1:
        places = locate_splits(map(folder_of, files), map(folder_of, [*images, *shards]))
        wanted = choice.choose({place.split for place in places.values() if place.split})
        candidates = {name for name in files if places[folder_of(name)].split == wanted}
    image_count, shard_count = (len(candidates.intersection(names)) for names in (images, shards))
    # Shards may have a few pictures beside them, and pictures the archive that they came in.
    if image_count >= max(1, 3 * shard_count):
        return open_images(tree, files, choice, only)
    if shard_count and isinstance(tree, Archive):
        raise UserError(f"{tree.root} holds shards, which cannot be read in it. Unpack it first.")
    if not shard_count:
        zips = [name for name in own if extension(name) == "zip"]
        if len(zips) != 1 or isinstance(tree, Archive):
            raise _no_data(tree.root / only, own)
        choice.inventory.note_unread(name for name in own if name not in zips)
        return _open_file(tree.root / zips[0], choice)
    split, chosen = choose_shards(shards, choice, only)
    choice.inventory.note_unread(_beside(own, shards))
    paths, related = ([str(tree.root / name) for name in names] for names in (chosen, shards))
    source = open_shards(paths, related, choice)
    source.split = source.split or split
    return source


def _require_one_named_configuration(tree: FileTree, data: list[str], choice: SplitChoice) -> None:
    """A snapshot from the Hub lists its configurations in the header of its README."""
    names = re.findall(r"config_name:\s*['\"]?([^\s'\"]+)", decode_text(tree.read("README.md")))
    folders = {part for folder in {folder_of(name) for name in data} for part in folder.split("/")}
    require_one_configuration(folders & {*names}, choice)


def _no_data(root: Path, files: Sequence[str]) -> UserError:
    found = list_names({f".{extension(name)} files" for name in files if "." in name})
    way_out = "Give one zip, or unpack them." if ".zip" in found else f"Give {_KINDS}."
    for mark, name in (("data_batch_1", "CIFAR10"), ("cifar-100-python/meta", "CIFAR100")):
        if batches := [root / file for file in files if f"{root}/{file}".endswith(f"/{mark}")]:
            way_out = (
                f"This is {name}'s own download: give torchvision:{name}:{batches[0].parents[1]}."
            )
    return UserError(f"{root} holds no images or shards (found: {found}). {way_out}")
