"""Files by relative name, whether they lie in a folder, a zip or an uncompressed tar."""

import os
import struct
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from gencore.console import size_text
from gencore.data.formats import records
from gencore.data.formats.file_lists import is_hidden, run_files, walk
from gencore.data.inventory import Inventory
from gencore.data.source import BadSample
from gencore.errors import UserError

MAX_TABLE_BYTES = 2 * 10**9
_ABSENT = (0, -1)


def read_place(folder: Path, place: Sequence[Any], what: str, any_size: bool = False) -> bytes:
    """A place is a path in `folder`. For a file in an archive, its offset and size follow."""
    name, *extent = place
    try:
        with open(os.path.join(folder, name), "rb") as file:
            offset, size, *zipped = extent or (0, os.fstat(file.fileno()).st_size)
            if size < 0:
                raise BadSample(f"{what} is not in the archive")
            if size > records.MAX_MEMBER_BYTES and not any_size:
                raise records.too_large(what)
            file.seek(offset)
            data = (_unzipping(file, size, *zipped) if zipped else file).read(size)
        if len(data) < size:
            raise EOFError
    except OSError as error:
        raise BadSample(f"{what} cannot be read: {error.strerror}") from error
    except (EOFError, struct.error, zlib.error, zipfile.BadZipFile) as error:
        raise BadSample(f"{what} is damaged or cut short in {name}") from error
    return data


def _unzipping(file: IO[bytes], *facts: int) -> Any:
    """`ZipFile.open` would make each worker read and hold the directory of the whole zip."""
    info = zipfile.ZipInfo("")
    info.file_size, info.compress_size, info.compress_type, info.CRC = facts
    file.seek(sum(struct.unpack("<26x2H", file.read(30))), os.SEEK_CUR)  # the name and the extras
    return zipfile.ZipExtFile(file, "r", info)


@dataclass(frozen=True)
class FileTree:
    root: Path
    extents: Mapping[str, Sequence[int]] | None = None
    """Where each file lies, if `root` is an archive."""

    @classmethod
    def of_zip(cls, path: Path) -> "FileTree":
        try:
            with zipfile.ZipFile(path) as archive:
                files = [file for file in archive.infolist() if not file.is_dir()]
        except (zipfile.BadZipFile, NotImplementedError) as error:
            raise UserError(f"{path} is not a whole zip ({error}). Download it again.") from None
        extents = {}
        for file in files:
            method, name = file.compress_type, file.filename.replace("\\", "/").removeprefix("./")
            if file.flag_bits & 1 or method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise UserError(f"{path} has a password or a rare compression. Unpack it first.")
            if not any(map(is_hidden, name.split("/"))):
                sizes = file.file_size, file.compress_size
                extents[name] = file.header_offset, *sizes, method, file.CRC
        return cls(path, extents)

    @property
    def folder(self) -> Path:
        """Where the paths in places start from."""
        return self.root if self.extents is None else self.root.parent

    def place(self, name: str) -> list[Any]:
        if self.extents is None:
            return [name]
        return [self.root.name, *self.extents.get(name, _ABSENT)]

    def names(self, inventory: Inventory, under: str = "") -> list[str]:
        """The visible files, without those of training runs."""

        def enter(folder: str) -> frozenset[str]:
            prefix = folder.removeprefix(os.path.join(self.root, ""))
            if own := run_files(folder):
                inventory.note(f"The folder {prefix or './'} holds a run, whose files are no data.")
            if not own or prefix == under:
                inventory.watch(folder)
            return own

        return list(walk(self.root, enter, under)) if self.extents is None else sorted(self.extents)

    def size(self, name: str, inventory: Inventory) -> int | None:
        """None if the file is absent."""
        if self.extents is not None:
            return self.extents[name][1] if name in self.extents else None
        size, *times = inventory.watch(path := os.path.join(self.root, name), whole=False)
        return size if any(times) or os.path.islink(path) else None

    def holds(self, name: str) -> bool:
        return name in (self.extents or ()) or os.path.isfile(os.path.join(self.root, name))

    def read(self, name: str, inventory: Inventory) -> bytes:
        """A file that describes the others."""
        if (size := self.size(name, Inventory()) or 0) > MAX_TABLE_BYTES:
            raise UserError(
                f"{self.root / name} has {size_text(size)}, and a table may have "
                f"{size_text(MAX_TABLE_BYTES)}. Store so much data as tar shards or parquet files."
            )
        inventory.watch(self.folder / self.place(name)[0])
        try:
            return read_place(self.folder, self.place(name), name, any_size=True)
        except BadSample as error:
            raise UserError(f"{error}. Check that it is there and that you may read it.") from None
