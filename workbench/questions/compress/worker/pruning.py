"""The short fine-tuning after pruning, and the magnitude pruning that runs during it."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.describe import optimizers_of
from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike
from workbench.errors import WorkloadError
from workbench.worker.knobs.initializer import KERNELS
from workbench.worker.loop import Controller, Loop
from workbench.worker.timing.turns import one_call

_STAGES = 20
_PRUNING_SHARE = 0.6  # of the steps; the rest are for recovery
_MOST_STEPS = 400
_MOST_SECONDS = 25.0
_PRUNED = (*KERNELS, "recurrent_kernel", "embeddings")


class FineTuning:
    def __init__(
        self, model: ModelLike, arguments: Callable[[], dict[str, Any]], steps: int | None
    ) -> None:
        """Without `steps`, it takes a few hundred, or as many as fit in a few seconds."""
        model.steps_per_execution = 1
        self._model = model
        self._arguments = arguments
        self._steps_per_stage = math.ceil((steps or _MOST_STEPS) / _STAGES)
        self._seconds_per_stage = math.inf if steps else _MOST_SECONDS / _STAGES
        self._loop = Loop(model, False, lambda: None)

    def run(self, on_stage: Callable[[float], None]) -> int:
        """Train, and return the number of steps. `on_stage` gets the share that is done.

        The learning rate falls to zero over the last steps.
        """
        rates = {}
        for optimizer in optimizers_of(self._model).values():
            rate = keras_private.learning_rate_of(optimizer)
            if isinstance(rate, float):
                rates[optimizer] = rate
        steps = 1

        def scale_rates(factor: float) -> None:
            for optimizer, rate in rates.items():
                optimizer.learning_rate = rate * factor

        def script() -> Controller[None]:
            nonlocal steps
            yield from one_call()
            deadline = time.perf_counter()
            for stage in range(_STAGES):
                done = stage / _STAGES
                on_stage(done)
                scale_rates(min(1, (1 - done) / (1 - _PRUNING_SHARE)))
                deadline += self._seconds_per_stage
                for _ in range(self._steps_per_stage):
                    yield from one_call()
                    steps += 1
                    if time.perf_counter() > deadline:
                        break

        self._loop.run(self._arguments(), script())
        scale_rates(1)
        return steps


class Masks:
    """Which weights are zero.

    The masks act as constraints, and so are applied again after every update.
    """

    def __init__(self, model: ModelLike) -> None:
        self._kernels = [weight for weight in model.trainable_weights if weight.name in _PRUNED]
        if not self._kernels:
            raise WorkloadError(
                "The model has no trainable kernel to prune. Unfreeze the layers that may be"
                " pruned."
            )
        self._masks = [
            tf.Variable(tf.ones(kernel.shape, kernel.dtype), trainable=False)
            for kernel in self._kernels
        ]

    @contextlib.contextmanager
    def enforced(self) -> Iterator[None]:
        own = [kernel.constraint for kernel in self._kernels]
        for kernel, mask, constraint in zip(self._kernels, self._masks, own, strict=True):
            kernel.constraint = _Masked(mask, constraint)
        yield
        for kernel, constraint in zip(self._kernels, own, strict=True):
            kernel.constraint = constraint

    @property
    def sparsity(self) -> float:
        arrays = [kernel.numpy() for kernel in self._kernels]
        return 1 - sum(map(np.count_nonzero, arrays)) / sum(array.size for array in arrays)

    def follow_schedule(self, start: float, end: float, done: float) -> None:
        """Prune quickly at first, while many weights matter little (Zhu and Gupta, 2017)."""
        sparsity = end + (start - end) * max(0.0, 1 - done / _PRUNING_SHARE) ** 3
        scores = [_scores(kernel.numpy()) for kernel in self._kernels]
        every = np.concatenate([score.ravel() for score in scores])
        if count := min(round(sparsity * every.size), every.size - 1):
            threshold = np.partition(every, count - 1)[count - 1]
            for kernel, mask, score in zip(self._kernels, self._masks, scores, strict=True):
                mask.assign(tf.cast(score > threshold, mask.dtype))
                kernel.assign(_masked(kernel.value, mask))


def _scores(kernel: Any) -> Any:
    """Return each weight's square over the sum of the squares in its layer that are no smaller.

    That is the LAMP score (Lee and others, 2021). Within a layer it gives the order of magnitudes.
    Across layers it spares the small ones, and empties none.
    """
    squares = np.square(kernel.astype("float64")).ravel()
    order = np.argsort(squares)[::-1]
    scores = np.empty(squares.size)
    scores[order] = squares[order] / np.maximum(np.cumsum(squares[order]), 1e-300)
    return scores.reshape(kernel.shape)


def _masked(weights: Any, mask: Any) -> Any:
    # A product would give -0.0, which compresses worse.
    return tf.where(mask > 0, weights, tf.zeros_like(weights))


class _Masked(keras.constraints.Constraint):  # type: ignore[misc]
    def __init__(self, mask: Any, own: Any) -> None:
        self._mask = mask
        self._own = own

    def __call__(self, weights: Any) -> Any:
        if self._own:
            weights = self._own(weights)
        return _masked(tf.convert_to_tensor(weights), self._mask)
