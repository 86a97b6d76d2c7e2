"""Finding duplicates and re-saved copies, by a sketch that survives JPEG and resizing."""

import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from gencore.data.look import look_of
from gencore.data.source import BadSample, IndexedSource, Transform

_SIDE, _COLOUR_SIDE = 16, 4  # JPEG keeps less of the colour than of the brightness
_LEVELS, _SHARE_OF_CONTRAST = 2.5, 0.1  # by their sum, the sketches of twins may differ
_WIDTH = _SIDE**2 + 2 * _COLOUR_SIDE**2
_MOST_COMPARED, _MOST_SUSPECTS, _MOST_BYTES = 10_000, 50_000, 10**9


def sketch(image: Image.Image) -> np.ndarray:
    """(2, width): of the picture and of its mirror image. Distances are in levels of 255."""
    small = image.resize((_SIDE, _SIDE), Image.Resampling.BOX).convert("RGBA")
    small = Image.alpha_composite(Image.new("RGBA", small.size, "grey"), small).convert("YCbCr")
    grey = np.asarray(small, np.float32)[..., 0] / _SIDE
    colour = np.asarray(small.reduce(_SIDE // _COLOUR_SIDE), np.float32)[..., 1:] / _COLOUR_SIDE / 2
    return np.stack([np.append(grey[:, ::way], colour[:, ::way]) for way in (1, -1)])


def are_twins(own: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which of the `others` (N, width) are twins of the picture with the sketch `own`."""
    tolerance = _LEVELS + _SHARE_OF_CONTRAST * _SIDE * own[0, : _SIDE**2].std()
    exact = "donot_use_mm_for_euclid_dist"
    distances = torch.cdist(torch.from_numpy(own), torch.from_numpy(others), compute_mode=exact)
    return (distances < tolerance).any(0).numpy()


def sketches(source: IndexedSource, transform: Transform, indices: Iterable[int]) -> np.ndarray:
    """(N, 2, width), NaN for what cannot be read. Without a picture, `transform`'s array counts."""

    channels = max(look_of(source).channels, 3)

    def one(index: int) -> np.ndarray:
        try:
            if (sample := source[index]).load_image:
                return sketch(replace(sample, fast=True).image(4 * _SIDE, channels))
            return _of_numbers(transform(sample, np.random.default_rng(0)).values())
        except BadSample:
            return np.full((2, _WIDTH), np.nan, np.float32)

    # A dataset from Python may use the global generators, which threads would share.
    threads = torch.get_num_threads() if source.stored_size(0) else 1
    with ThreadPoolExecutor(threads) as pool:
        return np.array([*pool.map(one, indices)], np.float32).reshape(-1, 2, _WIDTH)


def _of_numbers(row: Iterable[object]) -> np.ndarray:
    """The first array of a row, such as a latent, scaled to a photograph's contrast."""
    array = next((one for one in row if isinstance(one, np.ndarray) and one.size > 1), None)
    if array is None:
        raise BadSample("it has nothing to compare")
    values = F.adaptive_avg_pool1d(torch.tensor(array).float().reshape(1, -1), _WIDTH)
    return (values * 50 / _SIDE / values.std().clamp(min=1e-6)).expand(2, -1).numpy()


def worth_comparing(source: IndexedSource, other: IndexedSource, some: Sequence[int]) -> np.ndarray:
    """The samples of `source` among which to seek twins of `some` samples of `other`.

    That is all of a small set. Of a large one, it is those with the name or the file size of one.
    """
    sizes = {other.stored_size(index) or 0 for index in some} - {0}
    most = min(_MOST_BYTES * len(sizes) // sum(sizes), _MOST_SUSPECTS) if sizes else _MOST_COMPARED
    if len(source) <= min(most, _MOST_COMPARED):
        return np.arange(len(source))
    names, everything = {_subject(other.key(index)) for index in some}, range(len(source))
    named = [index for index in everything if _subject(source.key(index)) in names]
    sized = [index for index in everything if source.stored_size(index) in sizes]
    return np.unique(np.array(sized[:most] + named[:most], np.int64))


def _subject(key: str) -> str:
    """The same for a.jpg, a.png, "a (1).jpg" and "a - Copy.jpg"."""
    return re.sub(r"\s*\(\d+\)|[\s_-]*copy( of |[\s_-]*\d*)", "", PurePosixPath(key).stem.lower())
