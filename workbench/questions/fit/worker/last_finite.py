"""A copy of the training's last finite state, for when it turns to NaN."""

import functools
import math
import time
from typing import Any

import numpy as np

from workbench.capture.state import State, non_finite_weights, state_of
from workbench.compat.interfaces import ModelLike

_SHARE_OF_TIME = 0.02
_EXPLODED = 1000  # times the largest weight at the start


class LastFinite:
    def __init__(self, model: ModelLike, spec: Any, with_rates: bool) -> None:
        self._model = model
        self.current = functools.partial(state_of, model, spec, with_rates)
        self.state: State | None = None
        self.place = ""  # in the training, in words
        self._due = 0.0
        self._first_loss = math.nan
        self._bound = _EXPLODED * max(1.0, self._largest_weight())

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def _largest_weight(self) -> float:
        sizes = [np.abs(weight.numpy()).max(initial=0) for weight in self._model.trainable_weights]
        return float(max(sizes, default=0))

    def keep(self, logs: dict[str, Any], place: str) -> bool:
        """Copy the state, unless it is of no use. Return whether the weights are finite."""
        started = time.monotonic()
        is_finite = not non_finite_weights(self._model)
        loss = float(np.mean(np.asarray(logs.get("loss", 0), float)))
        if math.isnan(self._first_loss):
            self._first_loss = loss
        # The steps just before a NaN leave weights that are finite, and of no more use.
        is_usable = loss < self._first_loss or self._largest_weight() < self._bound
        if is_finite and math.isfinite(loss) and is_usable:
            self.state = self.current()
            self.place = place
        self._due = started + (time.monotonic() - started) / _SHARE_OF_TIME
        return is_finite
