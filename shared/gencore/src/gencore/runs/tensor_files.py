"""safetensors and torch files: written whole or not at all, and read without running code."""

import argparse
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from gencore.errors import RunError, UserError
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


def read_torch_file(path: str | Path) -> dict[str, Any]:
    """The mapping in a torch or safetensors file: tensors, plain values and argparse Namespaces."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise UserError(f"{path} is not a run folder, an exported model or a checkpoint file.")
    try:
        if is_safetensors(path):
            return load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about pickle protocols; failures are explained below
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except PermissionError:
        raise
    except Exception as error:  # a foreign file can fail in any way
        raise UserError(f"Cannot read {path}: {_explain(error)}") from None
    if not isinstance(content, Mapping):
        raise UserError(f"{path} holds a {type(content).__name__}, not a checkpoint's mapping.")
    return dict(content)


def write_torch_file(content: Mapping[str, Any], path: Path) -> None:
    """Save CPU tensors so that `torch.load(weights_only=True)` reads them, on Gaudi too."""
    with replacing(path) as aside, aside.open("wb") as file:
        try:
            torch.save(dict(content), file, pickle_protocol=2)
        except RuntimeError as error:
            raise RunError(f"Could not write {path}. Is the disk full? ({error})") from None


def _explain(error: Exception) -> str:
    if isinstance(error, pickle.UnpicklingError):
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            return (
                f"it holds a pickled {found[1]}, and loading that could run code. "
                "If you trust the file, save its tensors alone with torch.save."
            )
        if "Unsupported operand 149" in str(error):
            return (
                "it uses pickle protocol 4, as Gaudi's torch.save does, which cannot be loaded "
                "safely. If you trust the file, load it and save it with pickle_protocol=2."
            )
    return "it is not a checkpoint, or it is cut short. Check the path, or copy it again."
