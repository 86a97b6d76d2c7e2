"""Files by relative name, whether they lie in a folder, a zip or an uncompressed tar."""

import bisect
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from gencore.data.formats import records
from gencore.data.formats.file_lists import PackedStrings, entries, is_hidden, run_files
from gencore.data.inventory import Inventory
from gencore.data.source import BadSample
from gencore.errors import UserError

_RAW = -1  # In place of a zip's method: the offset is that of the bytes themselves.


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def list(self, inventory: Inventory, under: str = "") -> list[str]:
        """The visible files, without those of training runs. Links are followed."""

        def visit(prefix: str, above: frozenset[str]) -> Iterator[str]:
            folder = os.path.join(self.root, prefix)
            if (real := os.path.realpath(folder)) in above:
                return
            if own := run_files(folder):
                inventory.note(f"The folder {prefix or './'} holds a run, whose files are no data.")
                if above:
                    return
            inventory.watch(folder)
            inside = (entry for entry in entries(folder) if entry.name not in own)
            for entry in inside:
                if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                    yield from visit(f"{prefix}{entry.name}/", above | {real})
                elif entry.is_symlink() or entry.is_file():  # A broken link is named when read.
                    yield prefix + entry.name

        return list(visit(under and f"{under}/", frozenset()))

    def watch(self, name: str, inventory: Inventory) -> int | None:
        """The file's size, or None if it is absent."""
        path = os.path.join(self.root, name)
        size, *times = inventory.watch(path)
        return size if any(times) or os.path.islink(path) else None

    def holds(self, name: str) -> bool:
        return os.path.isfile(os.path.join(self.root, name))

    def path(self, name: str) -> Path | None:
        return self.root / name

    def read(self, name: str, limit: float = records.MAX_MEMBER_BYTES) -> bytes:
        path = self.root / name
        try:
            if path.stat().st_size > limit:
                raise records.too_large(path.name)
            return path.read_bytes()
        except OSError as error:
            raise BadSample(f"{path.name} cannot be read: {error.strerror}") from error


class Archive:
    """Read by offset, so that a worker needs neither the archive's directory nor a shared file."""

    def __init__(self, root: Path, places: Mapping[str, tuple[int, ...]]) -> None:
        """`places` has each file's offset and size; in a zip also stored size, method and CRC."""
        self.root, names = root, sorted(places)
        self._names = PackedStrings(names)
        rows = (places[name] for name in names)
        self._places = np.array([(*r, r[1], _RAW, 0)[:5] for r in rows], np.int64)

    @classmethod
    def of_zip(cls, path: Path) -> "Archive":
        try:
            with zipfile.ZipFile(path) as archive:
                files = [file for file in archive.infolist() if not file.is_dir()]
        except (zipfile.BadZipFile, NotImplementedError) as error:
            raise UserError(f"{path} is not a whole zip ({error}). Download it again.") from None
        methods = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if any(file.flag_bits & 1 or file.compress_type not in methods for file in files):
            raise UserError(f"{path} has a password or a rare compression. Unpack it first.")
        places = {
            name: (
                file.header_offset,
                file.file_size,
                file.compress_size,
                file.compress_type,
                file.CRC,
            )
            for file in files
            if not any(
                map(
                    is_hidden,
                    (name := file.filename.replace("\\", "/").removeprefix("./")).split("/"),
                )
            )
        }
        return cls(path, places)

    def list(self) -> list[str]:
        return [self._names[index] for index in range(len(self._names))]

    def _place(self, name: str) -> "tuple[int, ...] | None":
        index = bisect.bisect_left(self._names, name)
        found = index < len(self._names) and self._names[index] == name
        return tuple(self._places[index].tolist()) if found else None

    def watch(self, name: str, inventory: Inventory) -> int | None:
        place = self._place(name)
        return None if place is None else place[1]

    def holds(self, name: str) -> bool:
        return self._place(name) is not None

    def path(self, name: str) -> Path | None:
        return None

    def read(self, name: str, limit: float = records.MAX_MEMBER_BYTES) -> bytes:
        if (place := self._place(name)) is None:
            raise BadSample(f"{name} is not in the archive")
        offset, size, stored_size, method, crc = place
        if max(size, stored_size) > limit:
            raise records.too_large(name)
        try:
            with open(self.root, "rb") as file:
                if method != _RAW:  # A zip's header has 30 bytes, a name and an extra field.
                    offset += 30 + sum(
                        struct.unpack("<HH", os.pread(file.fileno(), 4, offset + 26))
                    )
                file.seek(offset)
                data = file.read(stored_size)
            if method == zipfile.ZIP_DEFLATED:
                data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, size + 1)
        except (OSError, struct.error, zlib.error) as error:
            raise BadSample(f"{name} cannot be read from the archive: {error}") from error
        if len(data) != size or (method != _RAW and zlib.crc32(data) != crc):
            raise BadSample(f"{name} is damaged in the archive")
        return data


FileTree = Folder | Archive
