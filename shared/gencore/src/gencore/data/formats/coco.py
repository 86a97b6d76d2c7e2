"""COCO's layout: a folder of images for each split, and their annotations in JSON."""

import json
import re
from collections import UserDict
from collections.abc import Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from gencore.data.decoding import read_image
from gencore.data.formats.file_lists import PackedStrings, digest, entries
from gencore.data.formats.records import read_captions
from gencore.data.formats.sample_table import SampleTable
from gencore.data.formats.splits import SplitChoice
from gencore.data.source import BadSample, Sample
from gencore.errors import UserError
from gencore.files import decode_text

_ANNOTATIONS = re.compile(r"(?:captions|instances)_(.+)\.json")


def open_coco(path: Path, choice: SplitChoice) -> "Coco | None":
    """Open COCO's root, a split's folder or an annotation file; None if `path` is none of them."""
    if splits := _image_folders(path):
        split = choice.choose(splits)
        return _list_split(path, split, splits[split], choice)
    named = _ANNOTATIONS.fullmatch(path.name)
    for root in path.parents[:2]:
        for split, folder in _image_folders(root).items():
            if folder == path or (named and named[1] == split):
                return _list_split(root, choice.choose([split]), folder, choice)
    return None


def _image_folders(root: Path) -> dict[str, Path]:
    if not (root / "annotations").is_dir():
        return {}
    matches = (_ANNOTATIONS.fullmatch(entry.name) for entry in entries(root / "annotations"))
    return {
        match[1]: folder
        for match in filter(None, matches)
        for folder in (root / "images" / match[1], root / match[1])
        if folder.is_dir()
    }


def read_annotations(path: Path) -> tuple[list[dict[str, Any]], dict[Any, list[dict[str, Any]]]]:
    """An annotation file's images in order, and its annotations by image."""
    try:
        content = json.loads(decode_text(path.read_bytes()))
        images = sorted(content["images"], key=lambda image: image["file_name"])
        by_image: dict[Any, list[dict[str, Any]]] = {image["id"]: [] for image in images}
        for annotation in content["annotations"]:
            by_image.get(annotation["image_id"], []).append(annotation)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(
            f"{path} is not a COCO annotation file: {reason}. Download or export it again."
        ) from None
    return images, by_image


def _list_split(root: Path, split: str, folder: Path, choice: SplitChoice) -> "Coco":
    captions, instances = (f"annotations/{kind}_{split}.json" for kind in ("captions", "instances"))
    has = {"caption": (root / captions).exists(), "annotations": (root / instances).exists()}
    file, inventory = root / (captions if has["caption"] else instances), choice.inventory
    for path in (root, folder, file.parent, file):
        inventory.watch(path)
    images, by_image = read_annotations(file)
    table = Coco("COCO", root, choice)
    table.details = {"folder": str(folder.relative_to(root)), "instances": instances}
    table.split, table.fields = split, frozenset({"image", *filter(has.get, has)})
    for image in images:
        notes = by_image[image["id"]] if has["caption"] else []
        texts = [text for note in notes for text in read_captions(note, choice.options)]
        table.add(f"{folder.name}/{image['file_name']}", image, texts)
    table.fingerprint = digest(json.dumps(table.entry(index)) for index in range(len(table)))

    present = {f"{folder.name}/{entry.name}" for entry in entries(folder) if entry.is_file()}
    unread = [*present - {*table.keys}, *(e.name for e in entries(root) if e.is_file())]
    others = (e.name for e in entries(file.parent) if not _ANNOTATIONS.fullmatch(e.name))
    inventory.note_unread([*unread, *(f"annotations/{name}" for name in others)])
    if has["caption"]:
        inventory.captions_from = captions
        bare = [str(image["file_name"]) for image in images if not by_image[image["id"]]]
        inventory.note_files("Images without a caption, skipped where one is needed", bare)
    return table


class _OnDemand(UserDict[str, Any]):
    def __getitem__(self, name: str) -> Any:
        return self.data[name]()


class Coco(SampleTable):
    """An entry holds COCO's record of the image, and its captions."""

    @cached_property
    def _instances(self) -> tuple[dict[Any, int], PackedStrings]:
        """Their large file is parsed only on demand. As text, they take a tenth of the memory."""
        _, by_image = read_annotations(self.root / self.details["instances"])
        texts = PackedStrings(map(json.dumps, by_image.values()))
        return {image_id: place for place, image_id in enumerate(by_image)}, texts

    def _annotations(self, image_id: Any) -> list[dict[str, Any]]:
        places, texts = self._instances
        return json.loads(texts[places[image_id]]) if image_id in places else []

    def __getitem__(self, index: int) -> Sample:
        image, captions = self.entry(index)
        if not isinstance(image["file_name"], str):
            raise BadSample("its file_name is not text")
        path = self.root / self.details["folder"] / image["file_name"]
        sample = Sample(self.key(index), partial(read_image, path), tuple(captions), path=path)
        sample.metadata = image
        if "annotations" in self.fields:
            sample.members = _OnDemand(annotations=partial(self._annotations, image["id"]))
        return sample

    def files(self, indices: Iterable[int] | None = None) -> Iterable[Path]:
        keys = map(self.key, range(len(self)) if indices is None else indices)
        above = (self.root / self.details["folder"]).parent
        return [*(above / key for key in keys), self.root / self.details["instances"]]
