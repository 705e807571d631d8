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
_MOST_STEPS, _MOST_SECONDS = 400, 25.0
_PRUNED = (*KERNELS, "recurrent_kernel", "embeddings")


class FineTuning:
    def __init__(
        self, model: ModelLike, arguments: Callable[[], dict[str, Any]], steps: int | None
    ) -> None:
        """Without `steps`, it takes a few hundred, or as many as fit in a few seconds."""
        model.steps_per_execution = 1
        self._model, self._arguments, self._steps = model, arguments, steps
        self._loop = Loop(model, False, lambda: None)
        self.steps = 0

    def run(self, on_stage: Callable[[float], None]) -> None:
        """`on_stage` gets the share of the steps that is done.

        The learning rate falls to zero over the last steps.
        """
        rates = {
            each: keras_private.learning_rate_of(each)
            for each in optimizers_of(self._model).values()
        }
        rates = {optimizer: rate for optimizer, rate in rates.items() if isinstance(rate, float)}

        def script() -> Controller[None]:
            yield from one_call()
            started, self.steps = time.perf_counter(), 1
            per_stage = math.ceil((self._steps or _MOST_STEPS) / _STAGES)
            for stage in range(_STAGES):
                on_stage(stage / _STAGES)
                for optimizer, rate in rates.items():
                    optimizer.learning_rate = rate * min(
                        1, (1 - stage / _STAGES) / (1 - _PRUNING_SHARE)
                    )
                for _ in range(per_stage):
                    yield from one_call()
                    self.steps += 1
                    if (
                        not self._steps
                        and time.perf_counter() - started > _MOST_SECONDS * (stage + 1) / _STAGES
                    ):
                        break

        self._loop.run(self._arguments(), script())
        for optimizer, rate in rates.items():
            optimizer.learning_rate = rate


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
        self.prune(end + (start - end) * max(0.0, 1 - done / _PRUNING_SHARE) ** 3)

    def prune(self, sparsity: float) -> None:
        scores = [_scores(kernel.numpy()) for kernel in self._kernels]
        every = np.concatenate([score.ravel() for score in scores])
        if count := min(round(sparsity * every.size), every.size - 1):
            threshold = np.partition(every, count - 1)[count - 1]
            for kernel, mask, score in zip(self._kernels, self._masks, scores, strict=True):
                mask.assign(tf.cast(score > threshold, mask.dtype))
                kernel.assign(_masked(kernel.value, mask))


def _scores(kernel: Any) -> Any:
    """Each weight's square over the sum of the squares that are no smaller in its layer (Lee and others, 2021).

    Within a layer that is the order of magnitudes. Across layers it spares the small ones, and
    empties none.
    """
    squares = np.square(kernel.astype("float64")).ravel()
    order, scores = np.argsort(squares), np.empty(squares.size)
    scores[order] = squares[order] / np.maximum(np.cumsum(squares[order][::-1])[::-1], 1e-300)
    return scores.reshape(kernel.shape)


def _masked(weights: Any, mask: Any) -> Any:
    # A product would give -0.0, which compresses worse.
    return tf.where(mask > 0, weights, tf.zeros_like(weights))


class _Masked(keras.constraints.Constraint):  # type: ignore[misc]
    def __init__(self, mask: Any, own: Any) -> None:
        self._mask, self._own = mask, own

    def __call__(self, weights: Any) -> Any:
        return _masked(
            tf.convert_to_tensor(self._own(weights) if self._own else weights), self._mask
        )
