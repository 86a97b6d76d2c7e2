"""torchvision's named datasets, and folders of idx files as MNIST and Fashion-MNIST come."""

import gzip
import inspect
import math
import re
import socket
import struct
import sys
import zlib
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gencore.data.formats.file_lists import cache_folder, digest, entries
from gencore.data.formats.splits import SplitChoice
from gencore.data.images import to_rgb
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


def _picture(image: Image.Image, min_side: int | None) -> Image.Image:
    return to_rgb(image)


class IdxFiles(IndexedSource):
    kind = "idx files"

    def __init__(self, images: Path, labels: Path | None) -> None:
        self._images = _read_idx(images, dimensions=3)
        self._labels = None if labels is None else _read_idx(labels, dimensions=1)
        self.fields = frozenset({"image"})
        self.fingerprint = digest([self._images.tobytes()])
        if self._labels is None:
            return
        if len(self._labels) != len(self._images):
            raise UserError(f"{labels} and {images} differ in length. Download them again.")
        self.fields |= {"label"}
        self.fingerprint = digest([self.fingerprint, self._labels.tobytes()])
        # The files name no classes, and Fashion-MNIST's are named exactly like MNIST's.
        if self._labels.max(initial=0) < 10:
            is_fashion = "fashion" in "/".join(images.parts[-3:]).lower()
            self.classes = _CLOTHES if is_fashion else _DIGITS

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> Sample:
        label = None if self._labels is None else int(self._labels[index])
        image = Image.fromarray(self._images[index])
        return Sample(self.key(index), partial(_picture, image), label=label)


def _read_idx(path: Path, dimensions: int) -> np.ndarray:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{dimensions + 1}I", file.read(4 * dimensions + 4))
            if magic != 0x800 + dimensions or math.prod(shape) > 8 << 30:
                raise ValueError("its header is wrong")
            return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)
    except (ValueError, EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is not a whole idx file: {error}. Download it again.") from None


def open_idx(root: Path, choice: SplitChoice) -> IdxFiles | None:
    """Open a folder of idx files, or return None if `root` holds none."""
    files = {path.name: path for path in sorted(root.glob("*-ubyte*")) if path.is_file()}
    matches = filter(None, map(_IDX_IMAGES.fullmatch, files))
    splits = {match[1].replace("t10k", "test"): match for match in matches}
    if not splits:
        return None
    split = choice.choose(splits)
    labels = [path for name, path in files.items() if name.startswith(f"{splits[split][1]}-labels")]
    source = IdxFiles(files[splits[split][0]], labels[0] if labels else None)
    source.split = split
    choice.inventory.classes_from = labels[0].name if labels else None
    choice.inventory.note_unread(e.name for e in entries(root) if e.name not in files)
    return source


class TorchvisionSet(IndexedSource):
    kind = "torchvision data set"

    def __init__(self, dataset: Any, name: str, split: str) -> None:
        self._dataset, self.split = dataset, split
        self.classes = list(getattr(dataset, "classes", None) or ())
        if name in ("MNIST", "SVHN", "USPS"):
            self.classes = _DIGITS
        # Imagenette gives each class several names.
        self.classes = [c if isinstance(c, str) else c[0] for c in self.classes]
        labelled = len(self) and self[0].label is not None
        self.fields = frozenset({"image", "label"} if labelled else {"image"})
        self.classes = self.classes if labelled else ()
        self.fingerprint = digest([name, split, len(self)])

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Sample:
        try:
            image, target = self._dataset[index]
        except OSError as error:
            raise BadSample(f"the image cannot be read: {error}") from error
        label = int(target) if isinstance(target, int | np.integer) and target >= 0 else None
        return Sample(self.key(index), partial(_picture, image), label=label)


def open_torchvision(address: str, choice: SplitChoice) -> TorchvisionSet:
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
    make = partial(
        kind, str(root), **({"split": split} if by_name else {"train": split == "train"})
    )
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(choice.options.stream_timeout)  # torchvision sets none.
    try:
        with redirect_stdout(sys.stderr):
            try:
                dataset = make(download=False)
            except (RuntimeError, OSError):
                dataset = make(download=True)
    except Exception as error:  # Each set fails in a way of its own.
        raise UserError(
            f"{name} is not in {root} and cannot be downloaded: {' '.join(str(error).split())}. "
            f"Fetch it where there is a network, and give its folder as torchvision:{name}:ROOT."
        ) from error
    finally:
        socket.setdefaulttimeout(previous_timeout)
    return TorchvisionSet(dataset, name, split)
