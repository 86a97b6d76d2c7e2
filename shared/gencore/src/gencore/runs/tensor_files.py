"""One safetensors file, whole or absent."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from gencore.errors import RunError
from gencore.files import replacing


def write_tensors(tensors: Mapping[str, Tensor], metadata: Mapping[str, str], path: Path) -> None:
    separate, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        separate[name] = tensor.clone() if storage in storages else tensor  # tied weights
        storages.add(storage)
    with replacing(path) as aside:
        aside.touch()  # reports a bad path as such, and shows the mode that the umask gives
        mode = aside.stat().st_mode
        try:
            save_file(separate, aside, {"format": "pt", **metadata})  # as other readers expect
        except SafetensorError as error:
            raise RunError(f"Could not write {path}: {error}") from None
        with suppress(OSError):  # some mounts have no modes
            aside.chmod(mode)


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"  # a length, then the JSON header
