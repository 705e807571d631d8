"""The interface of every strategy. The base class trains on one device."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from workbench.capture.stages import Stage
from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike
from workbench.protocol.messages import Readback
from workbench.worker.feed import for_fit

T = TypeVar("T")
StepFunction = Callable[[Any], Any]  # from a batch, or from an iterator, to the logs


class Strategy:
    replicas = 1
    leads = True  # False in every task of a cluster except the chief
    in_processes = False
    xla_obstacle: str | None = None
    # Set if every task reads the data itself, so that all must draw the same batches.
    seed: int | None = None
    # A variable of examples and steps, unless train_step sees each example once, in this process.
    counts: Any = None

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Return the scope in which the model's variables are made."""
        return contextlib.nullcontext()

    def adopt(self, model: ModelLike, readback: Readback) -> None:
        """Make the model train under this strategy, once the other knobs are set."""

    def feed(self, arguments: dict[str, Any], pipeline: Stage | None = None) -> dict[str, Any]:
        """Return this task's arguments of `fit`."""
        return for_fit(arguments, pipeline)

    def prepare(self, spec: Any) -> None:
        """Get ready for batches of this spec, without taking a step."""

    def step_from_here(self, model: ModelLike, iterator: Any) -> None:
        """Take one step, whose graph this process and no other partitions over the devices."""
        model.train_function(iterator)

    def settings(self) -> dict[str, Any]:
        """Return the effective values of the knobs that cannot be read from the model."""
        return {}

    def synchronise(self) -> None:
        """Wait for the steps that are under way."""

    def agree(self, value: T) -> T:
        """Return the chief's value, in every task."""
        return value

    def share(self, variables: list[Any]) -> None:
        """Give every task the chief's values."""

    def merge(self) -> None:
        """Give the chief the metrics and moving averages of all replicas."""
        self.synchronise()

    def staleness(self) -> float | None:
        """Return the mean number of updates by other workers that fall within a worker's step."""
        return None

    def bytes_per_step(self) -> float | None:
        """Return the bytes that all tasks sent per step, if they are counted.

        Every task must call this.
        """
        return None


def train_with(model: ModelLike, make: Callable[[], StepFunction]) -> None:
    """Have Keras's `fit` call what `make` gives, in the place of its own training function."""

    def make_train_function(force: bool = False) -> None:
        if force or model.train_function is None:
            keras_private.set_attribute(model, "train_function", make())

    keras_private.set_attribute(model, "make_train_function", make_train_function)
    keras_private.set_attribute(model, "train_function", None)


def fused(model: ModelLike, step: StepFunction) -> StepFunction:
    """Return a training function that takes `steps_per_execution` steps.

    Keras's own fails on a distributed iterator.
    """

    @tf.function(autograph=False, reduce_retracing=True)  # type: ignore[untyped-decorator]
    def further_steps(iterator: Any, logs: Any, count: Any) -> Any:
        def body(left: Any, batch: Any, _: Any) -> Any:
            logs = step(batch.get_value())
            return left - 1, tf.cond(left > 1, iterator.get_next_as_optional, lambda: batch), logs

        _, _, logs = tf.while_loop(
            lambda left, batch, _: (left > 0) & batch.has_value(),
            body,
            (count, iterator.get_next_as_optional(), logs),
            parallel_iterations=1,
        )
        return logs

    def train(iterator: Any) -> Any:
        batch = iterator.get_next_as_optional()
        if not batch.has_value():
            raise StopIteration
        logs = step(batch.get_value())
        if model.steps_per_execution == 1:
            return logs
        return further_steps(iterator, logs, tf.constant(model.steps_per_execution - 1))

    return train
