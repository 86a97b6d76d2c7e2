"""Columns of rows that lie in many files, read at random and written a batch at a time."""

import json
import os
import resource
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from gencore.errors import UserError


def _mapped(path: Path) -> np.ndarray:
    try:
        array = npy.open_memmap(path, "r")
    except (OSError, ValueError) as error:
        raise UserError(
            f"{path} is not a whole, readable .npy file of numbers ({error}). Make it again."
        ) from error
    if not array.shape:
        raise UserError(f"{path} does not hold rows of numbers. Save it as a plain array.")
    return np.asarray(array)


class NpyColumn:
    """The rows of several .npy files as one read-only array. `shape` is that of a row."""

    def __init__(
        self, paths: Sequence[str | Path], to_map: Callable[[Path], np.ndarray] = _mapped
    ) -> None:
        self._paths, self._to_map = [Path(path) for path in paths], to_map
        self._arrays: dict[int, np.ndarray] = {}
        arrays = map(self.mapped, range(len(paths)))
        shapes, dtypes = zip(*((array.shape, array.dtype) for array in arrays), strict=True)
        self.shape: tuple[int, ...] = shapes[0][1:]
        self.dtype: np.dtype = np.result_type(*{*dtypes})
        for path, shape in zip(paths, shapes, strict=True):
            if shape[1:] != self.shape:
                raise UserError(
                    f"The rows of {path} have shape {shape[1:]}, but those of {paths[0]} have "
                    f"{self.shape}. Use files that were made the same way."
                )
        self._starts = [*accumulate((shape[0] for shape in shapes), initial=0)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, indices: Any) -> np.ndarray:
        """A copy of one row, or of the rows at a slice or an array of indices."""
        if isinstance(indices, int):
            file, row = self.place_of(indices)
            return np.array(self.mapped(file)[row], self.dtype)[()]
        if isinstance(indices, slice):
            indices = np.arange(*indices.indices(len(self)))
        indices = np.asarray(indices, np.int64)
        rows = np.empty((indices.size, *self.shape), self.dtype)
        for file, places, rows_in_file in self.by_file(indices.ravel()):
            rows[places] = self.mapped(file)[rows_in_file]
        return rows.reshape(indices.shape + self.shape)

    def place_of(self, index: int) -> tuple[int, int]:
        """One row's file, and its number there. A loader asks for each sample, so this is fast."""
        if not 0 <= index < len(self):
            raise IndexError(f"row {index} of a column of {len(self)}")
        file = bisect_right(self._starts, index) - 1
        return file, index - self._starts[file]

    def by_file(self, indices: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """For each file concerned: its number, the places in `indices`, and its own row numbers."""
        if not indices.size:
            return
        places = np.argsort(indices)
        ordered = indices[places]
        if ordered[0] < 0 or ordered[-1] >= len(self):
            raise IndexError(f"rows {ordered[0]} to {ordered[-1]} of a column of {len(self)}")
        files = np.searchsorted(self._starts, ordered, side="right") - 1
        rows = ordered - np.take(self._starts, files)
        start = 0
        for last in [*np.flatnonzero(files[1:] != files[:-1]).tolist(), len(files) - 1]:
            yield int(files[start]), places[start : last + 1], rows[start : last + 1]
            start = last + 1

    def mapped(self, file: int) -> np.ndarray:
        if file in self._arrays:
            return self._arrays[file]
        array = self._to_map(self._paths[file])
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        # Each map holds a file descriptor. Past an eighth of those allowed, it lasts for one read.
        if len(self._arrays) < (allowed if 0 < allowed < 65_536 else 65_536) // 8:
            self._arrays[file] = array
        return array

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_arrays": {}}  # pickling a map would copy the whole file


def _spans_path(path: Path) -> Path:
    return path.with_suffix(".spans.npy")


class JsonColumn:
    """The lines of several .jsonl files, found through the byte spans stored beside each."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        # Mapped, a file stays readable if its cache is cleared during a run.
        self._bytes = NpyColumn(paths, partial(np.memmap, mode="r"))
        self._spans = NpyColumn([_spans_path(path) for path in paths])

    def __getitem__(self, indices: Any) -> Any:
        """One value, or a list of those at several indices."""
        if not isinstance(indices, int):
            return [self[int(index)] for index in indices]
        file, row = self._spans.place_of(indices)
        start, length = self._spans.mapped(file)[row].tolist()
        try:
            return json.loads(bytes(self._bytes.mapped(file).data[start : start + length]))
        except ValueError as error:
            raise UserError(f"{self._paths[file]} is damaged. Copy it again.") from error


class NpyWriter:
    """Appends rows to a .npy file, whose header has room for the count to grow."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._file = stack.enter_context(path.open("wb"))
        self._layout: tuple[np.dtype, tuple[int, ...]] | None = None
        self._count = 0

    def append(self, rows: np.ndarray) -> None:
        layout = (rows.dtype, rows.shape[1:])
        if rows.dtype.hasobject or self._layout not in (None, layout):
            raise ValueError(f"{self._file.name} cannot take {layout} after {self._layout}")
        self._layout, self._count = layout, self._count + len(rows)
        header = {"descr": npy.dtype_to_descr(rows.dtype), "shape": (self._count, *rows.shape[1:])}
        self._file.seek(0)
        npy.write_array_header_1_0(self._file, header | {"fortran_order": False})
        self._file.seek(0, os.SEEK_END)
        self._file.write(rows.tobytes())


class JsonWriter:
    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._file = stack.enter_context(path.open("wb"))
        self._spans = NpyWriter(_spans_path(path), stack)

    def append(self, rows: Sequence[Any]) -> None:
        lines = [json.dumps(row).encode() + b"\n" for row in rows]
        lengths = np.array([len(line) for line in lines], np.int64)
        starts = self._file.tell() + np.cumsum(lengths) - lengths
        self._spans.append(np.stack([starts, lengths], axis=1))
        self._file.writelines(lines)
