"""A name for the values of a model's weights."""

import hashlib
import zlib
from typing import Any

import numpy as np

from workbench.compat.interfaces import ModelLike


def weights_digest(model: ModelLike) -> str:
    """Digest every weight in full. The metrics, the optimizer and the seeds do not count."""
    try:
        arrays = model.get_weights()
    except ValueError:  # Keras 2 refuses while the model is not built
        arrays = []
    checksums = [(array.shape, _checksum(array)) for array in map(np.ascontiguousarray, arrays)]
    return hashlib.sha256(ascii(checksums).encode()).hexdigest()[:16]


def _checksum(array: Any) -> int:
    """It is taken after each cell, so it must be quick: about 0.04 s for 100 MB."""
    if array.dtype.hasobject:  # a vocabulary of Keras 2
        return zlib.crc32(ascii(array.tolist()).encode())
    return zlib.crc32(array.reshape(-1).view("uint8"))
