"""Settings for reading data. Trainers nest them as `--source.*`."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any

import tyro

from gencore.errors import UserError

READER = 2


@dataclass(frozen=True)
class DataOptions:
    """How to read the data."""

    split: str | None = None
    """The split to read. By default, train for training and a held-out one for evaluation."""
    image_column: str | None = None
    """The column or shard member that holds the image. By default, guessed from usual names."""
    caption_column: str | None = None
    """Columns, members or JSON keys for the caption, comma-separated: the first not null wins."""
    label_column: str | None = None
    """The column, member or JSON key for the class. By default, guessed from usual names."""
    class_caption: str = "{}"
    """The caption for data with classes but no captions; {} stands for the class name."""
    max_samples: int | None = None
    """Use only this many samples, always the same ones, spread over the whole dataset."""
    fast_images: bool = False
    """Decode large JPEGs at a reduced size, and resize with torch. Pixels differ slightly."""
    max_bad_share: float = 0.5
    """Stop when more than this share of the samples cannot be used."""
    stream_timeout: float = 60.0
    """Seconds without data after which an http or pipe: shard is opened again."""
    table: str | None = None
    """The table of captions or labels in a folder of images. By default, found by its contents."""
    reader: int = READER
    """The rules by which files are listed. A run or cache keeps its own; version 0.1 used 1."""
    dataset: Annotated[Any, tyro.conf.Suppress] = field(default=None, compare=False, repr=False)
    """Not a setting, and never stored: the dataset from Python, which `with_dataset` puts here."""

    def __post_init__(self) -> None:
        if self.max_samples is not None and self.max_samples < 1:
            raise UserError(f"source.max_samples must be at least 1, not {self.max_samples}.")
        if not 0 <= self.max_bad_share <= 1:
            raise UserError(f"source.max_bad_share must be from 0 to 1, not {self.max_bad_share}.")
        if not 0 < self.stream_timeout < math.inf:
            raise UserError(
                f"source.stream_timeout must be a positive number, not {self.stream_timeout}."
            )
        if not 1 <= self.reader <= READER:
            raise UserError(f"source.reader must be from 1 to {READER}, not {self.reader}.")
        if "{}" not in self.class_caption:
            raise UserError(
                f"source.class_caption is {self.class_caption!r}, which leaves out the class. "
                "Put {} where its name goes, as in 'a photo of a {}'."
            )
