"""A shard's latent as an array. No pickle gets to call anything, not even NumPy."""

import io
from collections.abc import Mapping

import numpy as np

from gencore.data import BadSample
from gencore.data.pickled_arrays import NotArrays, float_array, unpickle

PICKLED, PLAIN = "latent", "latent.npy"


def read_latent(members: Mapping[str, bytes]) -> np.ndarray:
    """(channels, side, side): finite float32, or uint8 for pixels. Raises `BadSample`."""
    if PLAIN not in members and PICKLED not in members:
        raise BadSample("it has no latent")
    try:
        if PLAIN in members:
            array = np.lib.format.read_array(io.BytesIO(members[PLAIN]), allow_pickle=False)
        else:
            array = float_array(unpickle(members[PICKLED]))
    except NotArrays as error:
        raise BadSample(f"its latent is {error}") from None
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
