"""`LiveWeights`: the one judge of whether the user's model still has the weights that a result is about."""

import hashlib
import zlib
from typing import Any

import numpy as np

from workbench.capture.workload import Workload
from workbench.live_model import LiveModel
from workbench.results.base import Result, weights_of


class LiveWeights:
    """Weights are named by a digest of their values.

    A script's model is not in the kernel until somebody asks for it. Until then, the snapshot's digest names them.
    """

    def __init__(self, live: LiveModel) -> None:
        self._live = live
        self._stored = ""  # the snapshot's digest
        self._of_values: dict[str, str] = {}  # for the digest of a snapshot, that of the weights in it

    @property
    def _is_readable(self) -> bool:
        return self._live.has_model and self._live.workload.description.kind.has_fit

    def now(self) -> str:
        """Return the name of the weights that the model has now."""
        return _digest(self._live.model) if self._is_readable else self._stored

    def name_in(self, snapshot: Workload) -> str:
        """Return the name of the weights in a snapshot that was just taken."""
        _, stored = snapshot.fingerprints()
        if snapshot.folder == self._live.workload.folder:
            self._stored = stored
        if not self._is_readable:
            return stored
        self._of_values[stored] = self.now()
        return self._of_values[stored]

    def differ_from(self, result: Result) -> bool:
        """Return whether the result is about other weights than the model has now."""
        name = weights_of(result)
        if name is None:
            return False
        self.remember(result)
        return self._of_values.get(name, name) != self.now()

    def remember(self, result: Result) -> None:
        """Read the result's weights from the snapshot, if the model came into the kernel after they were named."""
        is_unread = weights_of(result) == self._stored and self._stored not in self._of_values
        if is_unread and self._is_readable and self._live.workload.folder.exists():
            untouched = LiveModel(self._live.workload).model  # the user may have trained theirs since
            self._of_values[self._stored] = _digest(untouched)


def _digest(model: Any) -> str:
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
