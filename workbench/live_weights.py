"""`LiveWeights`: the one judge of whether the user's model still has the weights that a result is about."""

from workbench.capture.weights import weights_digest
from workbench.live_model import LiveModel
from workbench.results.base import Result, weights_of


class LiveWeights:
    def __init__(self, live: LiveModel) -> None:
        self._live = live

    def now(self) -> str:
        """Return the digest of the weights that the model has now.

        Until it is in the kernel, the snapshot has them.
        """
        workload = self._live.workload
        if self._live.has_model and workload.capabilities.has_one_model:
            return weights_digest(self._live.model)
        return workload.weights

    def differ_from(self, result: Result) -> bool:
        """Return whether the result is about other weights than the model has now."""
        digest = weights_of(result)
        return digest is not None and digest != self.now()
