"""NumPy arrays from the pickles that research code writes, read without running anything."""

import io
import pickle
import pickletools
from functools import partial
from typing import Any

import numpy as np

__all__ = ["NotArrays", "float_array", "unpickle"]

_MAX_OPERATIONS = 1000
_ALLOWED = {"numpy.dtype", "numpy.ndarray", "_codecs.encode"}
_ALLOWED |= {f"numpy.{core}.multiarray._reconstruct" for core in ("core", "_core")}
_ALLOWED |= {f"numpy.{core}.numeric._frombuffer" for core in ("core", "_core")}


class NotArrays(ValueError):
    """Says what the pickle is instead, as in "a pickled os.system"."""


class Recorded:
    """Stands in for a NumPy object, and only notes what the pickle would have made it from."""

    def __init__(self, name: str, *arguments: Any) -> None:
        self.name, self.arguments = name, arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ALLOWED:
            raise NotArrays(f"a pickled {module}.{name}, which is never loaded")
        return partial(Recorded, name)


def unpickle(raw: bytes) -> Any:
    """Plain values, with a `Recorded` for each array. Damaged bytes can raise any error."""
    # The unpickler allocates whatever a length or a memo index asks for, so look at those first.
    for count, (operation, argument, _) in enumerate(pickletools.genops(raw)):
        if max(count, int(argument or 0) if "PUT" in operation.name else 0) > _MAX_OPERATIONS:
            raise NotArrays("a pickle of something other than a few arrays")
    return _Unpickler(io.BytesIO(raw)).load()


def float_array(found: Any) -> np.ndarray:
    if not isinstance(found, Recorded):
        raise NotArrays(f"a pickled {type(found).__name__}, not an array")
    axes = None
    if found.name == "_frombuffer":
        data, dtype, shape, order, *rest = found.arguments
        if order == "K":  # the axes lie in memory in another order
            order, axes = "C", rest[0]
    else:
        _, shape, dtype, is_fortran, data = found.state
        order = "F" if is_fortran else "C"
    if dtype.arguments[0] not in ("f2", "f4", "f8") or dtype.state[1] not in ("<", ">", "="):
        raise NotArrays("not an array of floats")
    if isinstance(data, Recorded):  # protocol 2 stores bytes as text
        data = data.arguments[0].encode("latin1")
    array = np.frombuffer(data, dtype.state[1] + dtype.arguments[0]).reshape(shape, order=order)
    return array if axes is None else array.transpose(axes)
