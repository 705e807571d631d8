"""A copy of the training's last finite state, for when it turns to NaN."""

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
        self._model, self._spec, self._with_rates = model, spec, with_rates
        self.state: State | None = None
        self.place = ""  # in the training, in words
        self._due, self._first_loss = 0.0, math.nan
        self._bound = _EXPLODED * self._largest_weight()

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def current(self) -> State:
        return state_of(self._model, self._spec, self._with_rates)

    def _largest_weight(self) -> float:
        return max(
            [
                1.0,
                *(
                    float(np.abs(weight.numpy()).max(initial=0))
                    for weight in self._model.trainable_weights
                ),
            ]
        )

    def keep(self, logs: dict[str, Any], place: str) -> bool:
        """Copy the state, unless it is spoilt. Returns whether the weights are finite."""
        started, is_finite = time.monotonic(), not non_finite_weights(self._model)
        loss = float(np.mean(np.asarray(logs.get("loss", 0), float)))
        self._first_loss = loss if math.isnan(self._first_loss) else self._first_loss
        # The steps just before a NaN leave weights that are finite, and of no more use.
        if (
            is_finite
            and math.isfinite(loss)
            and (loss < self._first_loss or self._largest_weight() < self._bound)
        ):
            self.state, self.place = self.current(), place
        self._due = started + (time.monotonic() - started) / _SHARE_OF_TIME
        return is_finite
