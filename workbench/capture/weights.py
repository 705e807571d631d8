"""A digest of a model's weights."""

import zlib
from typing import Any

import numpy as np

from workbench.capture.workload import short_digest
from workbench.compat.interfaces import ModelLike


def weights_digest(model: ModelLike) -> str:
    """Digest every weight in full. The metrics, the optimizer and the seeds do not count."""
    try:
        arrays = map(np.ascontiguousarray, model.get_weights())
    except ValueError:  # Keras 2 refuses while the model is not built
        return short_digest([])
    return short_digest([(array.shape, checksum(array)) for array in arrays])


def checksum(array: Any) -> int:
    """Return the CRC-32 of an array.

    The weights' are taken after each cell, so it must be quick: about 0.04 s for 100 MB.
    """
    if array.dtype.hasobject:  # a vocabulary of Keras 2
        return zlib.crc32(ascii(array.tolist()).encode())
    return zlib.crc32(array.ravel().view("uint8"))
