"""COCO's layout: a folder of images for each split, and their annotations in JSON."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from gencore.data.formats.file_lists import PackedStrings, digest, entries
from gencore.data.formats.records import read_captions
from gencore.data.formats.splits import SplitChoice
from gencore.data.images import decode_image
from gencore.data.inventory import Inventory
from gencore.data.source import BadSample, IndexedSource, Sample
from gencore.errors import UserError

_ANNOTATIONS = re.compile(r"(?:captions|instances)_(.+)\.json")


def open_coco(path: Path, choice: SplitChoice) -> "Coco | None":
    """Open COCO's root, a split's folder or an annotation file; None if `path` is none of them."""
    if splits := _image_folders(path):
        split = choice.choose(splits)
        return Coco(path, split, splits[split], choice)
    named = _ANNOTATIONS.fullmatch(path.name)
    for root in path.parents[:2]:
        for split, folder in _image_folders(root).items():
            if folder == path or (named and named[1] == split):
                return Coco(root, choice.choose([split]), folder, choice)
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


def read_annotations(
    path: Path, inventory: Inventory | None = None
) -> tuple[list[dict[str, Any]], dict[Any, list[dict[str, Any]]]]:
    """An annotation file's images in order, and its annotations by image."""
    try:
        content = json.loads((inventory or Inventory()).decode(path.name, path.read_bytes()))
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


@lru_cache(maxsize=2)
def _instances(path: Path) -> tuple[dict[Any, int], PackedStrings]:
    # As text, the polygons take a tenth of the memory.
    _, by_image = read_annotations(path)
    return {id_: n for n, id_ in enumerate(by_image)}, PackedStrings(
        map(json.dumps, by_image.values())
    )


class _Members(Mapping[str, Any]):
    """An image's instance annotations. Their large file is parsed when they are first read."""

    def __init__(self, path: Path, image_id: Any) -> None:
        self._path, self._image_id = path, image_id

    def __getitem__(self, name: str) -> list[dict[str, Any]]:
        if name != "annotations":
            raise KeyError(name)
        positions, texts = _instances(self._path)
        return json.loads(texts[positions[self._image_id]]) if self._image_id in positions else []

    def __contains__(self, name: object) -> bool:
        return name == "annotations"

    def __iter__(self) -> Iterator[str]:
        yield "annotations"

    def __len__(self) -> int:
        return 1


class Coco(IndexedSource):
    kind = "COCO"

    def __init__(self, root: Path, split: str, folder: Path, choice: SplitChoice) -> None:
        self.split, self._folder = split, folder
        captions = root / "annotations" / f"captions_{split}.json"
        self._instances = captions.with_name(f"instances_{split}.json")
        captioned = captions.exists()
        file, inventory = captions if captioned else self._instances, choice.inventory
        for path in (root, folder, captions.parent, file):
            inventory.watch(path)
        images, by_image = read_annotations(file, inventory)
        inventory.captions_from = f"annotations/{captions.name}" if captioned else None
        listed = {str(image["file_name"]) for image in images}
        unread = [
            f"{folder.name}/{e.name}"
            for e in entries(folder)
            if e.name not in listed and e.is_file()
        ]
        unread += [entry.name for entry in entries(root) if entry.is_file()]
        unread += [
            f"annotations/{e.name}"
            for e in entries(captions.parent)
            if not _ANNOTATIONS.fullmatch(e.name)
        ]
        inventory.note_unread(unread)
        bare = [
            str(image["file_name"]) for image in images if captioned and not by_image[image["id"]]
        ]
        inventory.note_files("Images without a caption, skipped where one is needed", bare)

        def record(image: dict[str, Any]) -> str:
            notes = by_image[image["id"]] if captioned else []
            texts = [text for note in notes for text in read_captions(note, choice.options)]
            return json.dumps([image, texts])

        self._records = PackedStrings(map(record, images))
        found = {"image": True, "caption": captioned, "annotations": self._instances.exists()}
        self.fields = frozenset(name for name in found if found[name])
        self.fingerprint = digest(self._records[index] for index in range(len(self)))

    def __len__(self) -> int:
        return len(self._records)

    def key(self, index: int) -> str:
        return f"{self._folder.name}/{json.loads(self._records[index])[0]['file_name']}"

    def __getitem__(self, index: int) -> Sample:
        image, captions = json.loads(self._records[index])
        if not isinstance(image["file_name"], str):
            raise BadSample("its file_name is not text")
        path = self._folder / image["file_name"]
        return Sample(
            f"{self._folder.name}/{image['file_name']}",
            load_image=partial(decode_image, path),
            captions=tuple(captions),
            metadata=image,
            members=_Members(self._instances, image["id"]) if "annotations" in self.fields else {},
            path=path,
        )

    def files(self, indices: Iterable[int] | None = None) -> Iterable[Path]:
        chosen = range(len(self)) if indices is None else indices
        return [*(self._folder.parent / self.key(index) for index in chosen), self._instances]
