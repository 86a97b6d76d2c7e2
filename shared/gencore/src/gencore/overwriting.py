"""No command replaces a file that it did not write, unless it is given `--overwrite`.

A command claims its outputs before it works. What we write carries a mark inside, so that a
repeated command knows its own files without any record beside them.
"""

import itertools
import os
import zipfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal

from PIL import Image

from gencore.embedding_files import is_record
from gencore.errors import UserError
from gencore.picture_files import is_our_picture, read_captions
from gencore.run_folder import run_that_owns

__all__ = ["claim_chosen", "claim_typed"]

Kind = Literal["picture", "array", "model file", "torch file", "ONNX graph"]

METADATA_MARK = "gencore_samples_format"
"""A key of each row in the metadata.jsonl of a folder of samples."""
ARRAY_MARK = b"written by gencore"
"""A second array at the end of a .npy file, where `np.load` never looks."""


def claim_typed(
    path: Path, kind: Kind | None, overwrite: bool, inputs: Iterable[str | Path | None]
) -> None:
    """`--out` may replace a file of its own `kind` that is neither a run's nor one of `inputs`."""
    if overwrite:
        return
    if run := run_that_owns(path):
        raise _refusal(path, f"belongs to the run in {run}")
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    if any(_is_read_through(path, name) for name in inputs if name):
        raise _refusal(path, "is being read, as an input of this command")
    # One of our exports may be replaced by an export in another format.
    found = _kind_of(path)
    if kind and found != kind and (found != "model file" or kind in ("picture", "array")):
        raise _refusal(path, f"holds another kind of content than the {kind} to be written")


def claim_chosen(
    paths: Iterable[Path], overwrite: bool, is_ours: Callable[[Path], bool] | None = None
) -> None:
    """Files whose names the command chose may be replaced only if we wrote them."""
    for path in () if overwrite else paths:
        if os.path.lexists(path) and not (is_ours or _is_our_sample)(path):
            raise _refusal(path, "was not written by this command")


def claim_samples(
    folder: Path, names: Iterable[str], overwrite: bool, inputs: Sequence[str | None] = ()
) -> None:
    """The files of a folder of samples. Call it on one rank."""
    present = set() if overwrite or not folder.is_dir() else set(os.listdir(folder))
    paths = [folder / name for name in names if name in present]
    for path, name in itertools.product(paths, filter(None, inputs)):
        if _is_read_through(path, name):
            raise _refusal(path, "is being read, as an input of this command")
    claim_chosen(paths, overwrite)


def _is_our_sample(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.suffix == ".txt":  # the picture beside it holds the caption that we wrote
        captions = read_captions(path.with_suffix(".png"))
        return [path.read_bytes()] == [f"{text}\n".encode() for text in captions]
    if path.suffix == ".jsonl":
        return all(METADATA_MARK.encode() in line for line in path.read_bytes().splitlines())
    if path.suffix == ".json":
        return is_record(path)
    if path.suffix == ".npy":
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - len(ARRAY_MARK), 0))
            return file.read() == ARRAY_MARK
    return is_our_picture(path)


def _is_read_through(path: Path, name: str | Path) -> bool:
    """Whether the input `name` is this file, or a folder or pattern that holds it."""
    place, real = Path(os.path.realpath(os.path.expanduser(name))), Path(os.path.realpath(path))
    is_inside = real.is_relative_to(place) or real.match(str(place))
    return real == place or (is_inside and not is_our_picture(path))


def _kind_of(path: Path) -> Kind | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(9)
        if start[8:] == b"{":  # safetensors: a header's length, then the header
            header = file.read(min(int.from_bytes(start[:8], "little"), 100 << 20))
            return "model file" if b'"gencore_format"' in header else None
    if start.startswith(b"\x93NUMPY"):
        return "array"
    if start[2:] == b"\x12\x07pytor":  # after its version, an ONNX file names its producer
        return "ONNX graph"
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return (
                "torch file" if any(n.endswith("/data.pkl") for n in archive.namelist()) else None
            )
    try:
        Image.open(path).close()
    except (OSError, ValueError, Image.DecompressionBombError):
        return None
    return "picture"


def _refusal(path: Path, why: str) -> UserError:
    return UserError(f"{path} {why}. Choose another --out, or add --overwrite to replace it.")
