"""The files of a tar, and which of them form a sample."""

import re
import tarfile
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from gencore.data.formats.file_lists import is_hidden, is_image
from gencore.settings.data_options import DataOptions

_MAX_PADDING_BLOCKS = 1 << 15
_FIELD_WORD = re.compile(r"[a-z][a-z_-]*\d{0,3}", re.IGNORECASE)  # latent in 0.latent.npy


class _StrictHeader(tarfile.TarInfo):
    """`tarfile` alone takes a cut or damaged header for the end. Here only zeros are."""

    @classmethod
    def fromtarfile(cls, tar: Any) -> Any:
        padding = getattr(tar, "padding_blocks", 0)
        try:
            header = super().fromtarfile(tar)
        except (tarfile.HeaderError, MemoryError, OverflowError) as error:
            zeros = isinstance(error, tarfile.EOFHeaderError)  # type: ignore[attr-defined]
            if (zeros or padding) and padding < _MAX_PADDING_BLOCKS:
                tar.padding_blocks = padding + 1
                raise
            raise tarfile.ReadError(f"it is cut short or is not a tar file ({error})") from None
        if header.size < 0:
            raise tarfile.ReadError("it has a damaged header")
        tar.padding_blocks = 0
        return header


def open_tar(file: Any, mode: Literal["r:", "r|*"]) -> tarfile.TarFile:
    # Going on past the end marker also reads tars that were joined with cat.
    return tarfile.open(fileobj=file, mode=mode, tarinfo=_StrictHeader, ignore_zeros=True)


def visible_files(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """The files that belong to samples. Raises `tarfile.TarError` where the tar is damaged."""
    while (member := tar.next()) is not None:
        tar.members.clear()  # type: ignore[attr-defined]
        member.name = member.name.removeprefix("./")
        parts = [part for part in member.name.split("/") if part != ".."]
        is_meta = re.match(r"__[^/]*__(/|$)", member.name)
        if member.isreg() and not is_meta and not any(map(is_hidden, parts)):
            yield member


def key_and_field(name: str, options: DataOptions) -> tuple[str, str]:
    """WebDataset cuts at the first dot. Here, numbers and phrases between dots stay in the key.

    So 0.latent.npy is the field latent.npy of 0, but "at 10.15.07.png" is a png of its own.
    """
    folder, slash, file = name.rpartition("/")
    stem, _, field = file.partition(".")
    if "." in field and field != options.image_column:
        parts = field.split(".")
        words = 1
        while words < len(parts) and _FIELD_WORD.fullmatch(parts[-words - 1]):
            words += 1
        stem, field = ".".join([stem, *parts[:-words]]), ".".join(parts[-words:])
    return folder + slash + stem, field.lower()


def keys_and_fields(names: Sequence[str], options: DataOptions) -> list[tuple[str, str]]:
    """The same for all of a shard's names, which settle the cases that one name leaves open."""
    pairs = [key_and_field(name, options) for name in names]
    if all(name.count(".") < 2 for name in names):
        return pairs
    uses = Counter(field.rpartition(".")[0] for _, field in set(pairs) if is_image(field))
    undotted = {key for key, field in pairs if "." not in field}
    imageless = {key for key, _ in pairs} - {key for key, field in pairs if is_image(f".{field}")}

    def settled(name: str, key: str, field: str) -> tuple[str, str]:
        shortest = re.sub(r"\.[^/]*$", "", name)
        if key != shortest and shortest in imageless:  # 7.0.jpg and 7.1.jpg share 7.txt
            return shortest, name[len(shortest) + 1 :].lower()
        middle, _, ending = field.rpartition(".")
        # Nothing else has a .smith.jpg, and there is no john.jpg, so john.smith is a name.
        if uses[middle] == 1 and key not in undotted:
            return name[: -len(ending) - 1], ending
        return key, field

    return [settled(name, *pair) for name, pair in zip(names, pairs, strict=True)]
