"""torchvision's named datasets, and folders of idx files as MNIST and Fashion-MNIST come."""

import gzip
import inspect
import math
import re
import socket
import struct
import sys
import zlib
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gencore.data.formats.file_lists import cache_folder, digest, entries
from gencore.data.formats.splits import SplitChoice
from gencore.data.source import BadSample, IndexedSource, Sample
from gencore.errors import UserError
from gencore.hub import require

_IDX_IMAGES = re.compile(r"(train|t10k|test)-images[-.]idx3-ubyte(\.gz)?")
_DIGITS = tuple("0123456789")
_CLOTHES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_TWO, _THREE = ("train", "test"), ("train", "val", "test")
_SPLITS = {
    **dict.fromkeys(["CIFAR10", "CIFAR100", "MNIST", "FashionMNIST", "KMNIST", "USPS"], _TWO),
    **dict.fromkeys(["Food101", "GTSRB"], _TWO),
    **dict.fromkeys(["Flowers102", "DTD", "FGVCAircraft"], _THREE),
    "SVHN": (*_TWO, "extra"),
    "STL10": (*_TWO, "unlabeled", "train+unlabeled"),
    "CelebA": ("train", "valid", "test", "all"),
    "Imagenette": ("train", "val"),
}


class _Pairs(IndexedSource):
    """The items of `dataset` are a Pillow image or an array of grey levels, with a label."""

    def __init__(self, kind: str, dataset: Any, split: str, classes: Sequence[str]) -> None:
        self.kind, self._dataset, self.split = kind, dataset, split
        is_labelled = len(self) and self[0].label is not None
        self.fields = frozenset({"image", "label"} if is_labelled else {"image"})
        self.classes = classes if is_labelled else ()

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Sample:
        try:
            image, target = self._dataset[index]
        except OSError as error:
            raise BadSample(f"the image cannot be read: {error}") from error
        image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        label = int(target) if isinstance(target, int | np.integer) and target >= 0 else None
        return Sample(self.key(index), lambda min_side: image, label=label)


def _read_idx(path: Path, dimensions: int) -> np.ndarray:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{dimensions + 1}I", file.read(4 * dimensions + 4))
            if magic != 0x800 + dimensions or math.prod(shape) > 8 << 30:
                raise ValueError("its header is wrong")
            return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)
    except (ValueError, EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is not a whole idx file: {error}. Download it again.") from None


def open_idx(root: Path, choice: SplitChoice) -> IndexedSource | None:
    """Open a folder of idx files, or return None if `root` holds none."""
    files = {path.name: path for path in sorted(root.glob("*-ubyte*")) if path.is_file()}
    matches = filter(None, map(_IDX_IMAGES.fullmatch, files))
    splits = {match[1].replace("t10k", "test"): match for match in matches}
    if not splits:
        return None
    split = choice.choose(splits)
    file, prefix = files[splits[split][0]], f"{splits[split][1]}-labels"
    label_file = next((path for name, path in files.items() if name.startswith(prefix)), None)
    images = _read_idx(file, dimensions=3)
    labels = _read_idx(label_file, dimensions=1) if label_file else np.full(len(images), -1)
    if len(labels) != len(images):
        raise UserError(f"{label_file} and {file} differ in length. Download them again.")
    # The files name no classes, and Fashion-MNIST's are named exactly like MNIST's.
    classes = _CLOTHES if "fashion" in "/".join(file.parts[-3:]).lower() else _DIGITS
    pairs = list(zip(images, labels, strict=True))
    source = _Pairs("idx files", pairs, split, classes if labels.max(initial=0) < 10 else ())
    source.fingerprint = digest([images.tobytes()])
    if label_file:
        source.fingerprint = digest([source.fingerprint, labels.tobytes()])
        choice.inventory.classes_from = label_file.name
    choice.inventory.note_unread(e.name for e in entries(root) if e.name not in files)
    return source


def open_torchvision(address: str, choice: SplitChoice) -> IndexedSource:
    """Open `NAME[:ROOT]`, downloading the set if it is not there."""
    typed, _, folder = address.partition(":")
    name = {name.lower(): name for name in _SPLITS}.get(re.sub("[-_]", "", typed.lower()))
    if name is None:
        raise UserError(f"torchvision:{typed} is not known. Choose from {', '.join(_SPLITS)}.")
    split = choice.choose(_SPLITS[name])
    torchvision = require("torchvision", "torchvision")
    root = Path(folder).expanduser().absolute() if folder else cache_folder() / "torchvision"
    kind = getattr(torchvision.datasets, name)
    by_name = "split" in inspect.signature(kind).parameters
    which = {"split": split} if by_name else {"train": split == "train"}
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(choice.options.stream_timeout)  # torchvision sets none.
    try:
        with redirect_stdout(sys.stderr):
            try:
                dataset = kind(str(root), **which, download=False)
            except (RuntimeError, OSError):
                dataset = kind(str(root), **which, download=True)
    except Exception as error:  # Each set fails in a way of its own.
        raise UserError(
            f"{name} is not in {root} and cannot be downloaded: {' '.join(str(error).split())}. "
            f"Fetch it where there is a network, and give its folder as torchvision:{name}:ROOT."
        ) from error
    finally:
        socket.setdefaulttimeout(previous_timeout)
    # Imagenette gives each class several names.
    classes = [c if isinstance(c, str) else c[0] for c in getattr(dataset, "classes", None) or ()]
    is_digits = name in ("MNIST", "SVHN", "USPS")
    source = _Pairs("torchvision data set", dataset, split, _DIGITS if is_digits else classes)
    source.fingerprint = digest([name, split, len(source)])
    return source
