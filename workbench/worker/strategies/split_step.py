"""The user's `train_step`, cut in two where it hands gradients to an optimizer.

The gradients of several shards are summed between the halves. So clipping, loss scaling and
accumulation all see the gradient of the whole batch, as on one device.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from workbench.capture.state import make_variables
from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike, OptimizerLike, VariableLike
from workbench.errors import WorkloadError
from workbench.worker.feed import rows

_OPTIMIZERS = (keras.optimizers.Optimizer, keras.optimizers.LossScaleOptimizer)
_SHARD_STRIDE, _STEP_STRIDE = 7919, 1024  # between the seeds of shards, and between those of steps


def of_any_length(spec: Any) -> Any:
    def relaxed(part: Any) -> Any:
        if isinstance(part, tf.RaggedTensorSpec):
            return tf.RaggedTensorSpec(
                [None, *part.shape[1:]], part.dtype, part.ragged_rank, part.row_splits_dtype
            )
        return type(part)([None, *part.shape[1:]], part.dtype) if part.shape.rank else part

    return tf.nest.map_structure(relaxed, spec)


def refuse_if_eager(model: ModelLike) -> None:
    if model.run_eagerly or tf.config.functions_run_eagerly():
        raise WorkloadError(
            "This strategy needs a traced step, and the model runs eagerly. Leave run_eagerly off."
        )


class SplitStep:
    def __init__(self, model: ModelLike, spec: Any, seed: int = 0) -> None:
        self._model, self.spec, self._seed = model, of_any_length(spec), seed
        # An `apply`, its optimizer, and its variables.
        self._updates: list[tuple[Any, Any, list[Any]]] = []
        self._assigned: dict[int, Any] = {}
        self._traces: dict[int, Any] = {}
        refuse_if_eager(model)
        make_variables(model, self.spec)

    def trace(self, shard: int) -> Any:
        """Each shard has a trace of its own, so that its random operations are the same in every worker."""
        if shard not in self._traces:

            def gradient(data: Any) -> tuple[Any, Any]:
                tf.compat.v1.get_default_graph().seed = self._seed + shard
                return self._gradient(data)

            function = tf.function(
                gradient, autograph=False, jit_compile=bool(self._model.jit_compile)
            )
            self._traces[shard] = function.get_concrete_function(self.spec)
        return self._traces[shard]

    @property
    def size(self) -> int:
        """The length of the flat gradient.

        It and the properties below are known once a shard is traced.
        """
        return sum(variable.shape.num_elements() for variable in self.trained)

    @property
    def trained(self) -> list[Any]:
        return [variable for _, _, variables in self._updates for variable in variables]

    @property
    def updates(self) -> int:
        return len(self._updates)

    @property
    def statistics(self) -> list[Any]:
        """The weights that a step changes without a gradient, such as moving averages."""
        moved = [
            weight for weight in self._model.non_trainable_weights if id(weight) in self._assigned
        ]
        return [weight for weight in moved if keras.backend.is_float_dtype(weight.dtype)]

    def gradients(self, shards: dict[int, Any]) -> tuple[dict[int, Any], Any]:
        """Each shard's gradient times its rows, and the logs.

        Only the last shard updates the metrics.
        """
        traces = {shard: self.trace(shard) for shard in shards}
        state = [variable.value for variable in self._assigned.values()]
        seeds = [
            variable.value
            for variable in self._assigned.values()
            if keras_private.is_seed(variable)
        ]
        before, starts = (
            [tf.identity(variable) for variable in state],
            [tf.identity(seed) for seed in seeds],
        )
        found, logs = {}, None
        for index, (shard, data) in enumerate(shards.items()):
            for variable, value in zip(state, before, strict=True) if index else ():
                variable.assign(value)
            for seed, start in zip(seeds, starts, strict=True):
                seed.assign(start + tf.constant([_SHARD_STRIDE * shard, 0], seed.dtype))
            gradient, logs = _unless_empty(traces[shard], data)
            found[shard] = gradient * tf.cast(rows(data), tf.float32)
        for seed, start in zip(seeds, starts, strict=True):
            seed.assign(start + tf.constant([0, _STEP_STRIDE], seed.dtype))
        return found, logs

    def apply(self, gradient: Any) -> None:
        parts = iter(
            tf.split(gradient, [variable.shape.num_elements() for variable in self.trained])
        )
        for apply, optimizer, variables in self._updates:
            apply(
                optimizer,
                [tf.cast(tf.reshape(next(parts), v.shape), v.dtype) for v in variables],
                variables,
            )

    def _gradient(self, data: Any) -> tuple[Any, Any]:
        gradients: list[Any] = []
        with self._intercepted(gradients):
            logs = self._model.train_step(data)
        if not gradients:
            raise WorkloadError(
                "train_step gave no gradient to a Keras optimizer, so there is nothing to sum over"
                " the workers. Update the weights through optimizer.apply, or use the single"
                " strategy."
            )
        flat = [
            tf.reshape(tf.cast(tf.convert_to_tensor(part), tf.float32), [-1]) for part in gradients
        ]
        return tf.ensure_shape(tf.concat(flat, 0), [self.size]), tf.nest.map_structure(
            tf.convert_to_tensor, logs
        )

    @contextlib.contextmanager
    def _intercepted(self, gradients: list[Any]) -> Iterator[None]:
        self._updates, assign = [], keras.Variable.assign

        def recording(apply: Any) -> Any:
            def record(
                optimizer: OptimizerLike, given: Any, trainable_variables: Any = None
            ) -> None:
                variables = trainable_variables or keras_private.optimized_variables(optimizer)
                pairs = [pair for pair in zip(given, variables, strict=True) if pair[0] is not None]
                gradients.extend(gradient for gradient, _ in pairs)
                self._updates.append((apply, optimizer, [variable for _, variable in pairs]))

            return record

        def noted(variable: VariableLike, value: Any) -> Any:
            self._assigned[id(variable)] = variable
            return assign(variable, value)

        with contextlib.ExitStack() as stack:
            for cls, apply in [(cls, cls.apply) for cls in _OPTIMIZERS]:
                stack.enter_context(mock.patch.object(cls, "apply", recording(apply)))
            stack.enter_context(mock.patch.object(keras.Variable, "assign", noted))
            # A gradient could not leave a tf.function of the user's, so those are traced in line.
            stack.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
            tf.config.run_functions_eagerly(True)
            yield


def _unless_empty(trace: Any, data: Any) -> Any:
    """A short last batch can leave a shard without a row, on which a mean would be NaN."""

    def nothing() -> Any:
        outputs = trace.structured_outputs
        return tf.nest.map_structure(
            lambda part: tf.zeros([size or 0 for size in part.shape], part.dtype), outputs
        )

    return tf.cond(rows(data) > 0, lambda: trace(data), nothing)
