"""Walking a tar file strictly: `tarfile` alone takes a cut or damaged header for the end."""

import tarfile
from collections.abc import Iterator
from typing import Any, Literal

from gencore.console import warn
from gencore.data.listing import is_hidden
from gencore.data.records import MAX_MEMBER_BYTES
from gencore.data.source import BadSample, Sample

_MAX_HEADER_BYTES = 1 << 20
_MAX_PADDING_BLOCKS = 1 << 15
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
        parts = member.name.split("/")
        is_meta = parts[0].startswith("__") and parts[0].endswith("__")
        if member.isreg() and not is_meta and not any(is_hidden(p) for p in parts if p != ".."):
            yield member


def warn_if_archive(sample: Sample, name_in_shard: str) -> None:
    """A packed folder of images passes for a shard, but loses its classes and splits."""
    if len(sample.members) == 1 and sample.load_image and "/" in name_in_shard:
        warn(
            f"{sample.key} seems to come from a packed folder. Read as a shard, its subfolders "
            "give no classes and its splits are mixed. Unpack it to have them."
        )


def too_large(name: str) -> BadSample:
    return BadSample(f"its member {name} is larger than {MAX_MEMBER_BYTES >> 20} MiB")
