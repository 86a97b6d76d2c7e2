"""What the names of folders and images say: which are classes, and which are only companions."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from gencore.data.formats.file_lists import comparable, file_of, folder_of
from gencore.data.formats.records import numbered
from gencore.data.formats.splits import Place, SplitChoice, in_class_order, split_in_name
from gencore.data.inventory import Inventory

REPEAT_COUNT = re.compile(r"\d{1,3}_(?=.*[^\W\d_])")  # kohya's 20_dog, or an index as in 0_cat
_NOT_CLASSES = {"images", "image", "imgs", "img", "jpegimages", "annotations", "captions", "labels"}
_PICTURE_WORDS = {"images", "image", "imgs", "img", "jpegimages", "photos", "frames", "rgb", ""}
_MASKS = r"masks?|segs?|segmentations?(?:_?class|_?object)?|trimaps?|depths?|gt|ground_?truths?"
_COMPANIONS = rf"{_MASKS}|labels?|annotations?|normals?|alphas?|mattes?|edges?|canny|conditioning"
_COMPANIONS += r"|thumbs?|thumbnails?"
_MASK, _COMPANION = (
    re.compile(rf"(?<![a-z])(?:{words})(?![a-z])") for words in (_MASKS, _COMPANIONS)
)
_HALVES = {"source", "target", "input", "output", "hint", "control", "lr", "hr", "low", "high"}
_BUCKET = re.compile(r"(part|batch|shard|chunk)[\W_]?\d+|(0+|\d*00[01])[-_]\d*(999|000)", re.I)
_CLASS_TAR = re.compile(r"n\d+|(\d{1,4}[._-])?\D{2,}")  # WordNet's ids, or words


def _words(name: str) -> str:
    """A path without its ending, in lower case, with gtFine as gt_fine."""
    stem = name.rpartition(".")[0]
    return stem if stem.islower() else re.sub(r"(?<=[a-z])(?=[A-Z])", "_", stem).lower()


def companions(images: Collection[str], inventory: Inventory) -> set[str]:
    """The masks, depth maps and thumbnails that are named after other images."""
    suspects = {name for name in images if _COMPANION.search(_words(name))}
    if not suspects or len(suspects) == len(images):
        return set()

    def subject(name: str) -> tuple[str, ...]:
        words = re.split(r"[\W_]+", _COMPANION.sub("", _words(name)))
        return tuple(sorted(word for word in words if word not in _PICTURE_WORDS))

    subjects = {subject(name) for name in images if name not in suspects}
    paired = {name for name in suspects if subject(name) in subjects}
    # One face_mask.png beside face.png, among many other images, is just an image.
    paired = paired if 4 * len(paired) >= len(subjects) else set()
    inventory.note_files("Masks or other companions of images, which are left out", paired)
    others = [name for name in suspects - paired if _MASK.search(_words(name))]
    inventory.note_files("Images that are named like masks or depth maps, but are read", others)
    return paired


def folder_classes(
    images: Collection[str], places: Mapping[str, Place], choice: SplitChoice
) -> tuple[list[str], dict[str, int]]:
    """The classes that the folders of all splits' `images` name, and each folder's label."""
    inventory, paths = choice.inventory, dict[str, list[str]]()
    for folder in set(map(folder_of, images)):
        if path := [part for part in places[folder].path if part.lower() not in _NOT_CLASSES]:
            paths[folder] = [*map(comparable, path)]
    while len(tops := {p[0] for p in paths.values()}) == 1 and not REPEAT_COUNT.match(min(tops)):
        paths = {folder: path[1:] for folder, path in paths.items() if path[1:]}
    by_split = defaultdict(set)
    for folder, path in paths.items():
        by_split[places[folder].split].add(path[0])
    # An unlabelled split may have a folder of its own, such as test/unknown.
    fullest = max(by_split.values(), key=len, default=set())
    keys = {*map(choice.class_key, fullest)}
    sharing = [
        own
        for own in by_split.values()
        if len(own) == len(fullest) or keys & {*map(choice.class_key, own)}
    ]
    names = in_class_order(set().union(*sharing))
    if not names:
        return [], {}
    if _are_buckets(names, images, paths):
        inventory.note_files("Folders that only divide the images by number are not classes", names)
        return [], {}
    shown = {name: name for name in names}
    if all(map(REPEAT_COUNT.match, names)):
        inventory.note_files("Numbers before class names are dropped, and repeat nothing", names)
        names.sort(key=lambda name: int(name.partition("_")[0]))
        shown = {name: name.partition("_")[2] for name in names}
    spelling = choice.one_spelling(shown.values())
    shown = {folder: spelling[name] for folder, name in shown.items()}
    classes = list(dict.fromkeys(shown.values()))
    numbers = numbered(classes)
    labels = {folder: numbers[shown[path[0]]] for folder, path in paths.items() if path[0] in shown}
    deeper = [folder for folder in labels if len(paths[folder]) > 1]
    inventory.note_files("Folders below the class folders, whose images join that class", deeper)
    if len(halves := [name for name in classes if name.lower() in _HALVES]) > 1:
        inventory.note_files("Folders that look like halves of pairs, but are classes", halves)
    if "train" in classes:
        inventory.note("The folder train is read as a class, not as a split.")
    return classes, labels


def _are_buckets(names: list[str], images: Iterable[str], paths: Mapping[str, list[str]]) -> bool:
    """FFHQ's 00000, 01000, ...; or NVIDIA's and img2dataset's, which number folders and files."""
    if all(map(_BUCKET.fullmatch, names)):
        return True
    if not all(name.isdecimal() and len(name) >= 3 for name in names):
        return False
    if all(int(name) % 1000 == 0 and name.startswith("0") for name in names[:2]):
        return True
    sizes = {1000, 10_000, 100_000}
    for image in images:
        if path := paths.get(folder_of(image)):
            digits = re.findall(r"\d{1,18}", file_of(image).rpartition(".")[0])
            number = int(digits[-1]) if digits else -1
            folder = int(path[0]) if path[0] in names else -2
            sizes = {size for size in sizes if folder in (number // size, number // size * size)}
            if not sizes:
                return False
    return True


def shard_classes(shards: Collection[str], related: Iterable[str]) -> tuple[list[str], list[int]]:
    """The classes and each shard's label, if shards are named as classes are; else nothing."""

    def stem(path: str) -> str:
        return re.sub(r"\.(tar(\.\w+)?|tgz)$", "", file_of(path), flags=re.IGNORECASE)

    classes = in_class_order(set(map(stem, related)))
    lettered = {re.sub(r"[._-][a-z]{1,2}$", "", name) for name in classes}  # part_aa, part_ab
    are_splits = all(split_in_name(stem(shard)) for shard in shards)
    if are_splits or len(lettered) < 2 or not all(map(_CLASS_TAR.fullmatch, classes)):
        return [], []
    numbers = numbered(classes)
    return classes, [numbers[stem(shard)] for shard in shards]
