"""What a local file or folder is: a known layout, images, or shards; and which split to open."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gencore.data.formats.class_folders import REPEAT_COUNT
from gencore.data.formats.coco import open_coco
from gencore.data.formats.file_lists import (
    entries,
    extension,
    folder_of,
    holds_files,
    is_image,
    list_names,
    run_files,
)
from gencore.data.formats.file_trees import FileTree
from gencore.data.formats.hugging_face import open_saved
from gencore.data.formats.image_folder import open_images
from gencore.data.formats.metadata_tables import METADATA_NAMES, TABLE_SUFFIXES
from gencore.data.formats.shards import TARS, choose_shards, open_shards, require_one_configuration
from gencore.data.formats.splits import (
    SplitChoice,
    locate_splits,
    may_be_split,
    split_folders,
    split_word,
    splits_among,
)
from gencore.data.formats.torchvision_idx import open_idx
from gencore.data.inventory import Inventory, is_clutter
from gencore.data.source import Source
from gencore.errors import UserError
from gencore.files import decode_text

KINDS = "a folder or zip of images, WebDataset shards (.tar), parquet files or COCO's layout"


def open_file(path: Path, choice: SplitChoice) -> Source:
    choice.inventory.watch(path)
    if path.name.lower() in METADATA_NAMES:
        return open_folder(path.parent, choice)
    if (coco := open_coco(path, choice)) is not None:
        return coco
    if extension(path.name) == "zip":
        archive = FileTree.of_zip(path)
        return _open_listing(archive, archive.names(choice.inventory), choice)
    if extension(path.name) in TABLE_SUFFIXES and extension(path.name) != "parquet":
        options = replace(choice.options, table=str(path))
        return open_folder(path.parent, replace(choice, options=options))
    return open_files([str(path)], choice)


def open_files(paths: Sequence[str], choice: SplitChoice) -> Source:
    """Shards that the user named."""
    tars = [path for path in paths if path.lower().endswith(TARS)]
    shards = tars or [path for path in paths if extension(path) == "parquet"]
    if not shards:
        raise UserError(f"{paths[0]} is not a .tar or .parquet file. Give {KINDS}.")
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


def recognise(root: Path, choice: SplitChoice) -> Source | None:
    """The layouts that certain files give away."""
    choice.inventory.watch(root)
    found = (opener(root, choice) for opener in (open_saved, open_coco, open_idx))
    return next((source for source in found if source is not None), None)


def open_folder(root: Path, choice: SplitChoice) -> Source:
    if (known := recognise(root, choice)) is not None:
        return known
    inside = [entry for entry in entries(root) if not is_clutter(entry.name)]
    folders = [entry.name for entry in inside if entry.is_dir() and holds_files(entry)]
    for entry in inside:  # An empty folder may gain files.
        if entry.is_dir() and not run_files(entry.path):
            choice.inventory.watch(entry.path)
    splits = split_folders(folders)
    if any((root / name / "state.json").is_file() for name in splits):  # each from save_to_disk
        return open_folder(root / choice.choose(splits), choice)
    siblings = _sibling_splits(root)
    is_alone = len(folders) == 1 and all(e.is_dir(follow_symlinks=False) for e in inside)
    if is_alone and not (splits or siblings or REPEAT_COUNT.match(folders[0])):
        return open_folder(root / folders[0], choice)  # As unpacking an archive leaves it.
    files = FileTree(root).names(choice.inventory)
    if not siblings or len(splits_among(files)) > 1:
        return _open_listing(FileTree(root), files, choice)
    # The other splits, and the tables above them, may have classes that this one lacks.
    tree, files = FileTree(root.parent), [f"{root.name}/{name}" for name in files]
    choice.inventory.watch(root.parent)
    with suppress(OSError):
        above = (entry.name for entry in entries(root.parent) if entry.is_file())
        files += [name for name in above if extension(name) in TABLE_SUFFIXES]
        for name in sorted(siblings - {root.name}):
            files += tree.names(choice.inventory, f"{name}/")
    return _open_listing(tree, files, choice, only=root.name)


def _sibling_splits(root: Path) -> set[str]:
    """The splits of which `root` is one; empty if it is none."""
    names: list[str] = []
    if may_be_split(root.name):
        with suppress(OSError):
            names = [entry.name for entry in entries(root.parent) if entry.is_dir()]
    splits = set(split_folders(names))
    return splits if root.name in splits else {root.name} if split_word(root.name) else set()


def _open_listing(tree: FileTree, files: list[str], choice: SplitChoice, only: str = "") -> Source:
    """Open all `files` as images or as shards. `only` is the split's folder that the user named."""
    images = list(filter(is_image, files))
    # img2dataset leaves a table without images beside each folder of files.
    beside = {f"{name}.parquet" for name in set(map(folder_of, images)) if name[-1:].isdigit()}
    files = [name for name in files if name not in beside]
    tables = [name for name in files if extension(name) == "parquet"]
    tables = [name for name in tables if not (images and name.lower().endswith(METADATA_NAMES))]
    shards = [name for name in files if name.lower().endswith(TARS)] or tables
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
    if shard_count and tree.extents is not None:
        raise UserError(f"{tree.root} holds shards, which cannot be read in it. Unpack it first.")
    if not shard_count:
        zips = [name for name in own if extension(name) == "zip"]
        if len(zips) != 1 or tree.extents is not None:
            raise _no_data(tree.root / only, own)
        choice.inventory.note_unread(name for name in own if name not in zips)
        return open_file(tree.root / zips[0], choice)
    split, chosen = choose_shards(shards, choice, only)
    choice.inventory.note_unread(_beside(own, shards))
    paths, related = ([str(tree.root / name) for name in names] for names in (chosen, shards))
    source = open_shards(paths, related, choice)
    source.split = source.split or split
    return source


def _require_one_named_configuration(tree: FileTree, data: list[str], choice: SplitChoice) -> None:
    """A snapshot from the Hub lists its configurations in the header of its README."""
    readme = decode_text(tree.read("README.md", Inventory()))
    names = re.findall(r"config_name:\s*['\"]?([^\s'\"]+)", readme)
    folders = {part for folder in {folder_of(name) for name in data} for part in folder.split("/")}
    require_one_configuration(folders & {*names}, choice)


def _no_data(root: Path, files: Sequence[str]) -> UserError:
    found = list_names({f".{extension(name)} files" for name in files if "." in name})
    way_out = "Give one zip, or unpack them." if ".zip" in found else f"Give {KINDS}."
    for mark, name in (("data_batch_1", "CIFAR10"), ("cifar-100-python/meta", "CIFAR100")):
        if batches := [root / file for file in files if f"{root}/{file}".endswith(f"/{mark}")]:
            where = f"torchvision:{name}:{batches[0].parents[1]}"
            way_out = f"This is {name}'s own download: give {where}."
    return UserError(f"{root} holds no images or shards (found: {found}). {way_out}")
