"""`LiveWeights`: whether the user's model still has the weights that a result is about."""

import contextlib
import functools
import threading
from collections.abc import Iterator

from workbench.capture.weights import weights_digest
from workbench.live_model import LiveModel
from workbench.results.base import Result, weights_of


class LiveWeights:
    def __init__(self, live: LiveModel) -> None:
        self._live = live
        self._of_thread = threading.local()

    def now(self) -> str:
        """Return the digest of the weights that the model has now."""
        return getattr(self._of_thread, "digest", self._digest)()

    def differ_from(self, result: Result) -> bool:
        """Return whether the result is about other weights than the model has now."""
        digest = weights_of(result)
        return digest is not None and digest != self.now()

    @contextlib.contextmanager
    def digested_once(self) -> Iterator[None]:
        """Within this block, this thread reads the weights at most once for all results."""
        self._of_thread.digest = functools.cache(self._digest)
        try:
            yield
        finally:
            self._of_thread.digest = self._digest

    def _digest(self) -> str:
        if self._live.is_in_kernel:
            return weights_digest(self._live.model)
        return self._live.workload.weights
