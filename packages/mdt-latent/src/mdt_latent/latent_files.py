"""A shard's latent as an array. No pickle gets to call anything, not even NumPy."""

import io
import pickle
import pickletools
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from gencore.data import BadSample

PICKLED, PLAIN = "latent", "latent.npy"
_MAX_OPERATIONS = 1000  # an array takes about 60


def read_latent(members: Mapping[str, bytes]) -> np.ndarray:
    """(channels, side, side): finite float32, or uint8 for pixels. Raises `BadSample`."""
    if PLAIN not in members and PICKLED not in members:
        raise BadSample("it has no latent")
    try:
        if PLAIN in members:
            array = np.lib.format.read_array(io.BytesIO(members[PLAIN]), allow_pickle=False)
        else:
            array = _unpickle(members[PICKLED])
    except BadSample:
        raise
    except Exception as error:  # damaged bytes can fail in any way
        raise BadSample(f"its latent is not a readable array ({str(error)[:100]})") from None
    if array.ndim != 3 or array.shape[1] != array.shape[2] or not array.size:
        raise BadSample(f"its latent has shape {array.shape}, not (channels, side, side)")
    if array.dtype == np.uint8 and len(array) == 3:
        return array
    if array.dtype.kind != "f":
        raise BadSample(f"its latent holds {array.dtype}, not floats")
    with np.errstate(over="ignore"):
        array = array.astype(np.float32, order="C")
    if not np.isfinite(array).all():
        raise BadSample("its latent holds NaN or infinity")
    return array


class _Recorded:
    """Stands in for a NumPy object, and only notes what the pickle would have made it from."""

    def __init__(self, name: str, *arguments: Any) -> None:
        self.name, self.arguments = name, arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    ALLOWED = frozenset(
        ["numpy.dtype", "numpy.ndarray", "_codecs.encode"]
        + [f"numpy.{core}.multiarray._reconstruct" for core in ("core", "_core")]
        + [f"numpy.{core}.numeric._frombuffer" for core in ("core", "_core")]
    )

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self.ALLOWED:
            raise BadSample(f"its latent is a pickled {module}.{name}; only arrays are loaded")
        return partial(_Recorded, name)


def _unpickle(raw: bytes) -> np.ndarray:
    # The unpickler allocates whatever a length or a memo index asks for, so look at those first.
    for count, (operation, argument, _) in enumerate(pickletools.genops(raw)):
        if max(count, int(argument or 0) if "PUT" in operation.name else 0) > _MAX_OPERATIONS:
            raise BadSample("its latent is a pickle of something other than one array")
    found = _Unpickler(io.BytesIO(raw)).load()
    if not isinstance(found, _Recorded):
        raise BadSample(f"its latent is a pickled {type(found).__name__}, not an array")
    axes = None
    if found.name == "_frombuffer":
        data, dtype, shape, order, *rest = found.arguments
        if order == "K":  # the axes lie in memory in another order
            order, axes = "C", rest[0]
    else:
        _, shape, dtype, is_fortran, data = found.state
        order = "F" if is_fortran else "C"
    if dtype.arguments[0] not in ("f2", "f4", "f8") or dtype.state[1] not in ("<", ">", "="):
        raise BadSample("its latent is not an array of floats")
    if isinstance(data, _Recorded):  # protocol 2 stores bytes as text
        data = data.arguments[0].encode("latin1")
    array = np.frombuffer(data, dtype.state[1] + dtype.arguments[0]).reshape(shape, order=order)
    return array if axes is None else array.transpose(axes)
