"""mu and sigma from an .npy file that holds a pickled dict, as some of the original's do."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from gencore import UserError

_ARRAY_PARTS = ("_reconstruct", "ndarray", "dtype")


class _Inert:
    """Stands in for NumPy's constructors, and only remembers what the pickle hands them."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in _ARRAY_PARTS:
            return _Inert
        raise pickle.UnpicklingError(f"it holds a pickled {module}.{name}, which is never loaded")


def read_pickled_statistics(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            np.lib.format.read_magic(file)
            np.lib.format.read_array_header_1_0(file)
            (content,) = _Reader(file).load().state[-1]
        return {name: _numbers(content[name]) for name in ("mu", "sigma")}
    except Exception as error:  # a foreign pickle can fail in any way
        raise UserError(
            f"Cannot read reference statistics from {path}: {error}. Give an .npz or .npy file "
            "with the arrays mu and sigma, or a data set."
        ) from None


def _numbers(array: _Inert) -> np.ndarray:
    _, shape, dtype, is_fortran, raw = array.state
    kind = {"f4": "f4", "f8": "f8"}[dtype.arguments[0]]
    values = np.frombuffer(raw, np.dtype(kind).newbyteorder(dtype.state[1]))
    return values.reshape(shape, order="F" if is_fortran else "C").astype(np.float64)
