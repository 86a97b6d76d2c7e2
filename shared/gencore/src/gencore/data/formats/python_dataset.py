"""`train(config, data=dataset)`: a map-style torch Dataset or Hugging Face dataset as a source."""

import hashlib
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps

from gencore.data.decoding import read_image
from gencore.data.formats import records
from gencore.data.formats.file_lists import list_names
from gencore.data.formats.splits import SplitChoice
from gencore.data.order import spread
from gencore.data.rendering import Decoded, Deep, Rendering
from gencore.data.source import BadSample, IndexedSource, Sample
from gencore.errors import UserError
from gencore.settings import RunConfig

C = TypeVar("C", bound=RunConfig)

NAME = "python:dataset"
_LOOKED_AT = 32
# What float pixels may run between, narrowest first. Resampling overshoots a range a little.
_RANGES, _OVERSHOOT = ((0, 1), (-1, 1), (0, 255)), 0.1


def with_dataset(config: C, dataset: Any) -> C:
    """Settings that carry `dataset`, for `open_source(config.data, config.source)` to open."""
    if dataset is None:
        return config
    if config.data not in (None, NAME, type(config).create(preset=config.preset).data):
        raise UserError(f"The config names the data {config.data}, and data= others. Give one.")
    return replace(config, data=NAME, source=replace(config.source, dataset=dataset))


def open_dataset(choice: SplitChoice) -> "PythonDataset":
    if (dataset := choice.options.dataset) is None:
        raise UserError(
            "This run was given its dataset in Python. Resume it there, with train(config, "
            "data=dataset). For other commands, name images with --data."
        )
    split = choice.choose(dataset) if isinstance(dataset, Mapping) else None
    source = PythonDataset(dataset if split is None else dataset[split], choice)
    source.split = split
    return source


class PythonDataset(IndexedSource):
    """Items are images: alone, in a tuple with a label or a caption, or in a dict."""

    kind = "Python dataset"

    def __init__(self, dataset: Any, choice: SplitChoice) -> None:
        is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not is_indexed or isinstance(dataset, str | torch.utils.data.IterableDataset):
            raise UserError(
                f"data= takes a dataset with a length and items by index, not a "
                f"{type(dataset).__name__}. Of a DataLoader, give its `.dataset`; a path goes in "
                "the config, as Config.create(data=...)."
            )
        if not len(dataset):
            raise UserError("The dataset in data= is empty.")
        self._dataset, self._options = dataset, choice.options
        chosen = spread(len(dataset), min(len(dataset), _LOOKED_AT)).tolist()
        rows = [row for index in chosen if (row := self._try_row(index)) is not None]
        if not any(map(self._image_key, rows)):
            held = list_names(rows[0]) if rows else self.unreadable
            raise UserError(
                f"The dataset in data= gives no images ({held}). Its items must be PIL images or "
                "tensors: alone, first in a tuple, or under `image` in a dict. Name another key "
                "with source.image_column."
            )
        self._range = _pixel_range([row[key] for row in rows if (key := self._image_key(row))])
        if self._range:
            choice.inventory.note("Pixels are read as running from {} to {}.".format(*self._range))
        columns = (self._options.condition_column or records.SECOND_PICTURE).split(",")
        self._partners = {
            name: _pixel_range([row.get(name) for row in rows])
            for name in records.find_columns(rows[0], columns) * self._options.is_paired
        }
        label = records.label_column(rows[0], self._options)
        self.classes = _declared_classes(dataset, label) if label else ()
        self._numbers: dict[str, int] = {}
        if label and isinstance(rows[0][label], str):
            self.classes = self.classes or records.class_names(self._column(label), choice)
            self._numbers = records.numbered(self.classes)
        samples = [self._sample("", row) for row in rows]
        self.fields = frozenset().union(*map(records.fields_of, samples))
        self.fingerprint = _fingerprint(len(dataset), samples)

    def __len__(self) -> int:
        return len(self._dataset)

    def key(self, index: int) -> str:
        return f"item {index}"

    def __getitem__(self, index: int) -> Sample:
        return self.draw(index, 0)

    def draw(self, index: int, seed: int) -> Sample:
        return self._sample(self.key(index), self._row(index, seed))

    def _row(self, index: int, seed: int) -> Mapping[str, Any]:
        try:
            with _seeded((seed + index) % 2**32):
                item = self._dataset[int(index)]
        except OSError as error:  # an unreadable file. Any other error is a fault in the dataset.
            raise BadSample(f"it cannot be read: {error}") from error
        if isinstance(item, Mapping):
            return item
        image, *rest = item if isinstance(item, tuple | list) else [item]
        return {"image": image} | {_role(value): value for value in reversed(rest)}

    def _try_row(self, index: int) -> Mapping[str, Any] | None:
        try:
            return self._row(index, 0)
        except BadSample as error:
            self.unreadable = f"{self.key(index)}: {error}"
            return None

    def _column(self, name: str) -> Sequence[Any]:
        if name in getattr(self._dataset, "column_names", ()):  # without decoding each image
            return self._dataset.unique(name)
        return [row[name] for index in range(len(self)) if (row := self._try_row(index))]

    def _image_key(self, row: Mapping[str, Any]) -> str | None:
        key = records.image_column(row, self._options)
        if key is None and not self._options.image_column:
            pictures = [name for name in row if isinstance(row[name], Image.Image)]
            key = next(iter(records.find_columns(row, ["pixel_values", "images", *pictures])), None)
        return key if key is not None and row[key] is not None else None

    def _sample(self, key: str, row: Mapping[str, Any]) -> Sample:
        image, label = self._image_key(row), records.label_column(row, self._options)
        value: Any = row[label] if label else None
        value = value.item() if _role(value) == "label" and hasattr(value, "item") else value
        return Sample(
            key,
            load_image=partial(_picture, row[image], self._range) if image else None,
            captions=records.read_captions(row, self._options),
            label=records.read_label(value, self._numbers),
            metadata={k: v for k, v in row.items() if isinstance(v, int | float | str)},
            members={k: partial(_picture, row.get(k), own) for k, own in self._partners.items()},
        )


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """A dataset's own random transforms use the global generators, which a resume must repeat."""
    with ExitStack() as restore, torch.random.fork_rng(devices=[]):
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield


def _role(value: Any) -> str:
    """What a value that follows the image in a tuple is."""
    if isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], str)):
        return "caption"
    is_one_number = isinstance(value, torch.Tensor | np.ndarray) and value.reshape(-1).shape == (1,)
    return (
        "label"
        if is_one_number or isinstance(value, int | float | np.number)
        else records.SECOND_PICTURE
    )


def _declared_classes(dataset: Any, label: str) -> Sequence[str]:
    """From a ClassLabel feature, or torchvision's `classes`, also through a Subset."""
    feature = (getattr(dataset, "features", None) or {}).get(label)
    names = getattr(feature, "names", None) or getattr(dataset, "classes", None)
    if names is None and isinstance(dataset, torch.utils.data.Subset):
        return _declared_classes(dataset.dataset, label)
    return [] if names is None else [str(name) for name in names]


def _pixel_range(images: list[Any]) -> tuple[int, int] | None:
    """One for the whole dataset, so that a dark picture is not taken for another range."""
    arrays = [_array(image) for image in images if isinstance(image, torch.Tensor | np.ndarray)]
    values = [array[np.isfinite(array)] for array in arrays if array.dtype.kind == "f"]
    if not any(len(some) for some in values):
        return None
    least, most = (extreme(np.concatenate(values)) for extreme in (np.min, np.max))
    for pixel_range in _RANGES:
        if _is_within(least, most, pixel_range):
            return pixel_range
    raise UserError(
        f"The dataset's pixels run from {least:.3g} to {most:.3g}. They must run from 0 to 1, from "
        "-1 to 1, or from 0 to 255. Leave out its normalisation."
    )


def _is_within(least: float, most: float, pixel_range: tuple[int, int]) -> bool:
    low, high = pixel_range
    return low - _OVERSHOOT <= least and most <= high * (1 + _OVERSHOOT)


def _array(image: torch.Tensor | np.ndarray) -> np.ndarray:
    if isinstance(image, np.ndarray):
        return image
    return (image.float() if image.is_floating_point() else image).numpy(force=True)


def _picture(image: Any, pixel_range: tuple[int, int] | None, min_side: int | None) -> Decoded:
    if isinstance(image, Mapping) and image.get("bytes"):  # an Image feature that is not decoded
        return read_image(image["bytes"], min_side)
    if isinstance(image, Image.Image):
        try:
            return ImageOps.exif_transpose(image)
        except OSError as error:
            raise BadSample(f"the image cannot be read: {error}") from error
    if not isinstance(image, torch.Tensor | np.ndarray):
        raise BadSample(f"its image is a {type(image).__name__}, not a PIL image or a tensor")
    pixels = _array(image)
    pixels = pixels[None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or min(pixels.shape[0], pixels.shape[2]) > 4 or not pixels.size:
        raise BadSample(f"its image has shape {pixels.shape}, not (C, H, W) or (H, W, C)")
    pixels = pixels.transpose(1, 2, 0) if len(pixels) <= 4 else pixels
    if pixels.dtype in (np.uint16, np.int16):
        return Deep(pixels, {})
    low, high = pixel_range if pixel_range and pixels.dtype.kind == "f" else (0, 255)
    if not _is_within(pixels.min(), pixels.max(), (low, high)):
        raise BadSample(f"its pixels do not run from {low} to {high}")
    levels = ((pixels.astype(np.float32) - low) * (255 / (high - low))).round().clip(0, 255)
    levels = levels[..., 0] if levels.shape[2] == 1 else levels
    return Image.fromarray(levels.astype(np.uint8))


def _fingerprint(length: int, samples: list[Sample]) -> str:
    digest = hashlib.sha256(str(length).encode())
    for sample in samples:
        digest.update(repr((sample.captions, sample.label)).encode())
        with suppress(BadSample):
            digest.update(replace(sample, rendering=Rendering(plain_images=True)).image().tobytes())
    return digest.hexdigest()
