"""The originals' `torch.save` files, read without running the code that a pickle may hold."""

import argparse
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from gencore.errors import RunError, UserError
from gencore.files import replacing
from gencore.runs.tensor_files import is_safetensors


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
