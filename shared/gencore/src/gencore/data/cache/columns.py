"""Columns of rows that lie in many files, read at random and written a batch at a time."""

import json
import mmap
import os
import resource
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from gencore.errors import UserError

# Each map holds a file descriptor. Past a quarter of those allowed, a map lasts for one read.
_lasting_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def _may_keep_map() -> bool:
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return len(_lasting_maps) < (allowed if 0 < allowed < 65_536 else 65_536) // 4


class _Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype
    offset: int


def _read_header(path: Path) -> _Header:
    try:
        with path.open("rb") as file:
            old = npy.read_magic(file) == (1, 0)
            read = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
            header = _Header(*read(file), file.tell())
            size = os.fstat(file.fileno()).st_size
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is not a readable .npy file ({error}). Make it again.") from error
    if header.dtype.hasobject or not header.shape:
        raise UserError(f"{path} does not hold rows of numbers. Save it as a plain array.")
    if size < header.offset + int(np.prod(header.shape)) * header.dtype.itemsize:
        raise UserError(f"{path} is cut short. Copy or make it again.")
    return header


class NpyColumn:
    """The rows of several .npy files as one read-only array. `shape` is that of a row."""

    def __init__(self, paths: Sequence[str | Path]) -> None:
        self._paths = [Path(path) for path in paths]
        self._headers = [_read_header(path) for path in self._paths]
        self.shape: tuple[int, ...] = self._headers[0].shape[1:]
        self.dtype: np.dtype = np.result_type(*{header.dtype for header in self._headers})
        for path, header in zip(self._paths, self._headers, strict=True):
            if header.shape[1:] != self.shape:
                raise UserError(
                    f"The rows of {path} have shape {header.shape[1:]}, but those of "
                    f"{self._paths[0]} have {self.shape}. Use files that were made the same way."
                )
        self._starts = np.cumsum([0, *(header.shape[0] for header in self._headers)])
        self._arrays: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, indices: Any) -> np.ndarray:
        """A copy of one row, or of the rows at a slice or an array of indices."""
        if isinstance(indices, slice):
            indices = np.arange(*indices.indices(len(self)))
        indices = np.asarray(indices, np.int64)
        rows = np.empty((indices.size, *self.shape), self.dtype)
        for file, places, rows_in_file in self.by_file(indices.ravel()):
            rows[places] = self._array(file)[rows_in_file]
        return rows.reshape(indices.shape + self.shape)

    def by_file(self, indices: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """For each file concerned: its number, the places in `indices`, and its own row numbers."""
        if not indices.size:
            return
        places = np.argsort(indices)
        ordered = indices[places]
        if ordered[0] < 0 or ordered[-1] >= len(self):
            raise IndexError(f"rows {ordered[0]} to {ordered[-1]} of a column of {len(self)}")
        files = np.searchsorted(self._starts, ordered, side="right") - 1
        rows = ordered - self._starts[files]
        start = 0
        for last in [*np.flatnonzero(files[1:] != files[:-1]).tolist(), len(files) - 1]:
            yield int(files[start]), places[start : last + 1], rows[start : last + 1]
            start = last + 1

    def _array(self, file: int) -> np.ndarray:
        if file in self._arrays:
            return self._arrays[file]
        shape, fortran_order, dtype, offset = self._headers[file]
        with self._paths[file].open("rb", buffering=0) as opened:
            memory = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
        array = np.ndarray(shape, dtype, memory, offset, order="F" if fortran_order else "C")
        if _may_keep_map():
            _lasting_maps.add(memory)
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
        self._spans = NpyColumn([_spans_path(path) for path in paths])

    def __getitem__(self, indices: Any) -> list[Any]:
        indices = np.asarray(indices, np.int64)
        spans = self._spans[indices].tolist()
        values: list[Any] = [None] * len(spans)
        for file, places, _ in self._spans.by_file(indices):
            with self._paths[file].open("rb", buffering=0) as opened:
                for place in places.tolist():
                    start, length = spans[place]
                    try:
                        values[place] = json.loads(os.pread(opened.fileno(), length, start))
                    except ValueError as error:
                        raise UserError(f"{opened.name} is damaged. Copy it again.") from error
        return values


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
        header = {
            "descr": npy.dtype_to_descr(rows.dtype),
            "fortran_order": False,
            "shape": (self._count, *rows.shape[1:]),
        }
        self._file.seek(0)
        npy.write_array_header_1_0(self._file, header)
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
