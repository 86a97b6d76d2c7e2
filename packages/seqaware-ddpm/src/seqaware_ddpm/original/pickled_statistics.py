"""mu and sigma from an .npy file that holds a pickled dict, as some of the original's do."""

from pathlib import Path
from typing import Any

import numpy as np

from gencore import UserError
from gencore.data.pickled_arrays import NotArrays, float_array, unpickle


def read_pickled_statistics(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            np.lib.format.read_magic(file)
            np.lib.format.read_array_header_1_0(file)
            (content,) = unpickle(file.read()).state[-1]
        return {name: float_array(content[name]).astype(np.float64) for name in ("mu", "sigma")}
    except Exception as error:  # a foreign pickle can fail in any way
        reason = f"it holds {error}" if isinstance(error, NotArrays) else error
        raise UserError(
            f"Cannot read reference statistics from {path}: {reason}. Give an .npz or .npy file "
            "with the arrays mu and sigma, or a dataset."
        ) from None
