"""`--val-share`: the samples that training leaves out, chosen by their names alone."""

import hashlib

import numpy as np

from gencore.data.source import IndexedSource


def is_held_out(source: IndexedSource, share: float) -> np.ndarray:
    """A flag for each sample. It is the same for any seed or rank, and in a cache of the source."""
    hashes = b"".join(
        hashlib.blake2s(source.key(index).encode(errors="replace"), digest_size=4).digest()
        for index in range(len(source))
    )
    return np.frombuffer(hashes, "<u4") < share * 2**32
