"""The user's `train_step`, cut in two where it hands gradients to an optimizer.

The gradients of several shards are summed between the halves. So clipping, loss scaling and
accumulation all see the gradient of the whole batch, as on one device.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import keras
import tensorflow as tf

from workbench.capture.state import make_variables
from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike, OptimizerLike, VariableLike
from workbench.errors import WorkloadError
from workbench.worker.feed import rows
from workbench.worker.strategies.flat import flattened, unflattened

_OPTIMIZERS = (keras.optimizers.Optimizer, keras.optimizers.LossScaleOptimizer)
_SHARD_STRIDE = 7919  # between the seeds of shards
_STEP_STRIDE = 1024  # between the seeds of steps


def of_any_length(spec: Any) -> Any:
    def relaxed(part: Any) -> Any:
        if not part.shape.rank:
            return part
        shape = [None, *part.shape[1:]]
        if isinstance(part, tf.RaggedTensorSpec):
            return tf.RaggedTensorSpec(shape, part.dtype, part.ragged_rank, part.row_splits_dtype)
        return type(part)(shape, part.dtype)

    return tf.nest.map_structure(relaxed, spec)


def refuse_if_eager(model: ModelLike) -> None:
    if model.run_eagerly or tf.config.functions_run_eagerly():
        raise WorkloadError(
            "This strategy needs a traced step, and the model runs eagerly. Leave run_eagerly off."
        )


class _Update(NamedTuple):
    """A call of an optimizer's `apply` within the step."""

    apply: Any  # the class's own function
    optimizer: OptimizerLike
    variables: list[Any]


class SplitStep:
    """`updates` and the properties are known once a shard has been traced."""

    def __init__(self, model: ModelLike, spec: Any, seed: int = 0) -> None:
        self._model = model
        self.spec = of_any_length(spec)
        self._seed = seed
        self.updates: list[_Update] = []
        self._assigned: dict[int, Any] = {}  # the variables that the step assigns, by id
        self._traces: dict[int, Any] = {}
        self._compile = tf.function(autograph=False, jit_compile=bool(model.jit_compile))
        self.compiled_apply = self._compile(self.apply)
        refuse_if_eager(model)
        make_variables(model, self.spec)

    def trace(self, shard: int) -> Any:
        """Return the function from a shard's batch to its flat gradient and its logs.

        Each shard has its own trace, so that its random operations are the same in every worker.
        """

        def gradient(data: Any) -> tuple[Any, Any]:
            tf.compat.v1.get_default_graph().seed = self._seed + shard
            return self._gradient(data)

        if shard not in self._traces:
            self._traces[shard] = self._compile(gradient).get_concrete_function(self.spec)
        return self._traces[shard]

    @property
    def size(self) -> int:
        """The length of the flat gradient."""
        return sum(variable.shape.num_elements() for variable in self.trained)

    @property
    def trained(self) -> list[Any]:
        return [variable for update in self.updates for variable in update.variables]

    @property
    def statistics(self) -> list[Any]:
        """The weights that a step changes without a gradient, such as moving averages."""
        return [
            weight
            for weight in self._model.non_trainable_weights
            if id(weight) in self._assigned and keras.backend.is_float_dtype(weight.dtype)
        ]

    def gradients(self, shards: dict[int, Any]) -> tuple[dict[int, Any], Any]:
        """Return each shard's gradient times its rows, and the logs.

        Only the last shard updates the metrics.
        """
        traces = {shard: self.trace(shard) for shard in shards}
        # Each variable that the step assigns, with its value before the step.
        state = [(each, tf.identity(each.value)) for each in self._assigned.values()]
        seeds = [(each.value, start) for each, start in state if keras_private.is_seed(each)]
        found: dict[int, Any] = {}
        for shard, data in shards.items():
            if found:
                for variable, start in state:
                    variable.value.assign(start)
            for seed, start in seeds:
                seed.assign(start + tf.constant([_SHARD_STRIDE * shard, 0], seed.dtype))
            gradient, logs = _unless_empty(traces[shard], data)
            found[shard] = gradient * tf.cast(rows(data), tf.float32)
        for seed, start in seeds:
            seed.assign(start + tf.constant([0, _STEP_STRIDE], seed.dtype))
        return found, logs

    def apply(self, gradient: Any) -> None:
        parts = iter(unflattened(gradient, self.trained))
        for apply, optimizer, variables in self.updates:
            apply(optimizer, [next(parts) for _ in variables], variables)

    def _gradient(self, data: Any) -> tuple[Any, Any]:
        with self._intercepted() as gradients:
            logs = self._model.train_step(data)
        if not gradients:
            raise WorkloadError(
                "train_step gave no gradient to a Keras optimizer, so there is nothing to sum over"
                " the workers. Update the weights through optimizer.apply, or use the single"
                " strategy."
            )
        flat = tf.ensure_shape(flattened(gradients), [self.size])
        return flat, tf.nest.map_structure(tf.convert_to_tensor, logs)

    @contextlib.contextmanager
    def _intercepted(self) -> Iterator[list[Any]]:
        """Collect the gradients that optimizers get, without applying them."""
        self.updates = []
        gradients: list[Any] = []
        assign = keras.Variable.assign

        def recording(apply: Any) -> Any:
            def record(
                optimizer: OptimizerLike, given: Any, trainable_variables: Any = None
            ) -> None:
                variables = trainable_variables or keras_private.optimized_variables(optimizer)
                update = _Update(apply, optimizer, [])
                self.updates.append(update)
                for gradient, variable in zip(given, variables, strict=True):
                    if gradient is not None:
                        gradients.append(gradient)
                        update.variables.append(variable)

            return record

        def noted(variable: VariableLike, value: Any) -> Any:
            self._assigned[id(variable)] = variable
            return assign(variable, value)

        # All are read before any is patched, since one class inherits from the other.
        patches = [mock.patch.object(cls, "apply", recording(cls.apply)) for cls in _OPTIMIZERS]
        with contextlib.ExitStack() as stack:
            for patch in (*patches, mock.patch.object(keras.Variable, "assign", noted)):
                stack.enter_context(patch)
            # A gradient could not leave a tf.function of the user's, so those are traced in line.
            stack.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
            tf.config.run_functions_eagerly(True)
            yield gradients


def _unless_empty(trace: Any, data: Any) -> Any:
    """Call the trace, or give zeros for a shard without a row, on which a mean would be NaN.

    A short last batch can leave such a shard.
    """

    def zeros(part: Any) -> Any:
        return tf.zeros([size or 0 for size in part.shape], part.dtype)

    return tf.cond(
        rows(data) > 0,
        lambda: trace(data),
        lambda: tf.nest.map_structure(zeros, trace.structured_outputs),
    )
