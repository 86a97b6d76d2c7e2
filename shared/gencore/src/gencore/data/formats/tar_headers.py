"""Walking a tar file strictly: `tarfile` alone takes a cut or damaged header for the end."""

import os
import re
import tarfile
from collections.abc import Iterator
from typing import Any, BinaryIO, Literal

from gencore.data.formats.file_lists import is_hidden

_MAX_HEADER_BYTES = 1 << 20
_MAX_PADDING_BLOCKS = 1 << 15
_ONLY_TIME = re.compile(rb"\d+ mtime=[\d.]+\n\0+")
_LONG_HEADERS = (b"x", b"g", b"X", b"L", b"K")  # pax records and GNU long names


class _Header(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, tar: Any) -> Any:
        padding = getattr(tar, "padding_blocks", 0)
        try:
            header = super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            zeros = isinstance(error, tarfile.EOFHeaderError)  # type: ignore[attr-defined]
            if (zeros or padding) and padding < _MAX_PADDING_BLOCKS:
                tar.padding_blocks = padding + 1
                raise
            raise tarfile.ReadError(f"it is cut short or is not a tar file ({error})") from None
        tar.padding_blocks = 0
        return header

    def _proc_member(self, tar: Any) -> Any:
        if self.size < 0 or (self.type in _LONG_HEADERS and self.size > _MAX_HEADER_BYTES):
            raise tarfile.ReadError("it has a damaged header")
        return super()._proc_member(tar)  # type: ignore[misc]


def open_tar(file: Any, mode: Literal["r:", "r|*"]) -> tarfile.TarFile:
    # Going on past the end marker also reads tars that were joined with cat.
    return tarfile.open(fileobj=file, mode=mode, tarinfo=_Header, ignore_zeros=True)


def visible_files(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """The files that belong to samples. Raises `tarfile.TarError` where the tar is damaged."""
    while (member := tar.next()) is not None:
        tar.members.clear()  # type: ignore[attr-defined]
        member.name = member.name.removeprefix("./")
        if member.isreg() and _is_visible(member.name):
            yield member


def _is_visible(name: str) -> bool:
    parts = name.split("/")
    is_meta = parts[0].startswith("__") and parts[0].endswith("__")
    return not is_meta and not any(is_hidden(part) for part in parts if part != "..")


def file_places(file: BinaryIO) -> Iterator[tuple[str, int, int]]:
    """The name, offset and size of each visible file in an uncompressed tar."""
    position = 0
    while place := _plain_file_at(file, position):
        name, offset, size = place
        position = offset + size + -size % 512
        if _is_visible(name):
            yield place
    # The end of the tar, damage, and every rarer kind of header are left to tarfile.
    file.seek(position)
    with open_tar(file, "r:") as tar:
        for member in visible_files(tar):
            yield member.name, member.offset_data, member.size


def _plain_file_at(file: BinaryIO, position: int) -> tuple[str, int, int] | None:
    """Read a header as shard writers make it, several times faster than tarfile does."""
    file.seek(position)
    header = file.read(512)
    try:
        # Python puts a pax record with a fractional time before each file.
        if header[156:157] == b"x" and _size(header) <= 512:
            if not _ONLY_TIME.fullmatch(file.read(512)):
                return None
            header = file.read(512)
        if header[156:157] != b"0" or header[345:346] != b"\0":  # 345: a long name's prefix
            return None
        name = os.fsdecode(header[:100].partition(b"\0")[0]).removeprefix("./")
        return name, file.tell(), _size(header)
    except ValueError:
        return None


def _size(header: bytes) -> int:
    checksum, size = (int(field.strip(b" \0"), 8) for field in (header[148:156], header[124:136]))
    if len(header) < 512 or size < 0 or checksum != sum(header) - sum(header[148:156]) + 256:
        raise ValueError("damaged header")
    return size
