"""Settings for reading data. Trainers nest them as `--source.*`."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from tyro.conf import Suppress

from gencore.errors import UserError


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
    pairs: Literal["left", "right"] | None = None
    """Each file holds a pair, and this half is the condition. Of a tuple, left is the first."""
    condition_data: str | None = None
    """A folder with each picture's condition, under the picture's name."""
    val_condition_data: str | None = None
    """That folder for --val-data."""
    condition_column: str | None = None
    """Columns or members for each picture's condition, comma-separated: the first present wins."""
    class_caption: str = "{}"
    """The caption for data with classes but no captions; {} stands for the class name."""
    max_samples: int | None = None
    """Use only this many samples, always the same ones, spread over the whole dataset."""
    fast_images: bool = False
    """Decode large JPEGs at a reduced size, and resize with torch. Pixels differ slightly."""
    levels: tuple[float, float] | None = None
    """The values of black and white in pictures of more than 8 bits. By default, from the data."""
    ground: Literal["white", "black", "grey"] | None = None
    """What a model without alpha sees behind transparency. By default, a ground that contrasts."""
    pixel_art: bool | None = None
    """Resize by repeating or averaging pixels. By default, for small pictures in few colours."""
    pure_ground: bool | None = None
    """Learn pure white and black as a little beyond the range, so that such a ground is drawn
    clean. By default, if a quarter of all pixels are so."""
    first_picture: bool = False
    """Of a file with several pages, frames or bands, read the first. Otherwise it is unusable."""
    allow_crop: bool = False
    """Let a model of squares train on pictures of which that cuts off more than half."""
    plain_images: bool = False
    """Take no look at the pictures: all are RGB on white, without colour profiles or a range."""
    max_bad_share: float = 0.05
    """Stop when more than this share of the samples cannot be used."""
    stream_timeout: float = 60.0
    """Seconds without data after which an http or pipe: shard is opened again."""
    skip_broken_shards: bool = False
    """Go on without the shards that are missing, are damaged or keep failing."""
    table: str | None = None
    """The table of captions or labels in a folder of images. By default, found by its contents."""
    # The rest are no settings, and are never stored.
    dataset: Annotated[Any, Suppress] = field(default=None, compare=False, repr=False)
    """The dataset from Python, which `with_dataset` puts here."""
    sample_list: Annotated[Path | None, Suppress] = field(default=None, compare=False, repr=False)
    """The file in which a run or an unfinished cache keeps the list of its samples."""
    lister: Annotated[Any, Suppress] = field(default=None, compare=False, repr=False)
    """Stands in for `list_samples`, for work that began under other rules."""

    @property
    def is_paired(self) -> bool:
        return bool(self.pairs or self.condition_data or self.condition_column)

    def for_val_data(self) -> Self:
        """Without what names files of the training data."""
        if self.condition_data and not self.val_condition_data:
            raise UserError("--val-data needs its own conditions. Give --val-condition-data.")
        return replace(self, table=None, condition_data=self.val_condition_data)

    def __post_init__(self) -> None:
        if self.condition_data and (self.pairs or self.condition_column):
            raise UserError("--condition-data holds the conditions. Leave out it or the other way.")
        if self.max_samples is not None and self.max_samples < 1:
            raise UserError(f"source.max_samples must be at least 1, not {self.max_samples}.")
        if not 0 <= self.max_bad_share <= 1:
            raise UserError(f"source.max_bad_share must be from 0 to 1, not {self.max_bad_share}.")
        if not 0 < self.stream_timeout < math.inf:
            raise UserError(
                f"source.stream_timeout must be a positive number, not {self.stream_timeout}."
            )
        if self.levels and not -math.inf < self.levels[0] < self.levels[1] < math.inf:
            raise UserError(f"source.levels must be black and then white, not {self.levels}.")
        if "{}" not in self.class_caption:
            raise UserError(
                f"source.class_caption is {self.class_caption!r}, which leaves out the class. "
                "Put {} where its name goes, as in 'a photo of a {}'."
            )
