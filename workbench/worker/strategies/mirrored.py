"""Several devices in one process, by MirroredStrategy."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from workbench.capture.describe import capabilities_of
from workbench.capture.state import make_variables
from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike, OptimizerLike
from workbench.compat.libraries import inner_optimizer
from workbench.protocol.messages import Readback
from workbench.worker.feed import rows
from workbench.worker.strategies.base import StepFunction, Strategy, fused, train_with


class Mirrored(Strategy):
    xla_obstacle = "Keras turns XLA off under several replicas"

    def __init__(self, devices: list[str], as_written: bool) -> None:
        """With `as_written`, the user chose mirroring and Keras's rules stay.

        Otherwise the updates equal those of one device.
        """
        self._strategy = tf.distribute.MirroredStrategy(devices)
        self._as_written = as_written
        self.replicas = len(devices)
        # For each replica, the number of rows in the batch that it is tracing.
        self._rows: dict[Any, Any] = {}

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        with self._strategy.scope(), keras_private.metrics_summed_on_read():
            yield

    def adopt(self, model: ModelLike, readback: Readback) -> None:
        self._model = model
        if capabilities_of(model).mirrors_unaided:
            return
        keras_private.build_from_one_replica(model)
        if not self._as_written:
            keras_private.leave_losses_unscaled()
        for optimizer in keras_private.optimizer_attributes(model).values():
            inner = inner_optimizer(optimizer)
            if not self._as_written or inner.gradient_accumulation_steps:
                self._reduce_first(optimizer)
                keras_private.apply_reduced_gradients(inner)
        train_with(model, lambda: fused(model, self._step(model)))

    def prepare(self, spec: Any) -> None:
        if not capabilities_of(self._model).mirrors_unaided:
            make_variables(self._model, spec)

    def _step(self, model: ModelLike) -> StepFunction:
        def on_replica(data: Any) -> Any:
            self._rows[_replica()] = tf.cast(rows(data), tf.float32)
            return model.train_step(data)

        def mean(values: Any) -> Any:
            parts = self._strategy.experimental_local_results(values)
            return tf.reduce_mean(parts, axis=0) if len(parts) > 1 else parts[0]

        def step(data: Any) -> Any:
            return tf.nest.map_structure(mean, self._strategy.run(on_replica, args=(data,)))

        traced = tf.function(step, autograph=False, reduce_retracing=True)
        return step if model.run_eagerly else traced

    def _reduce_first(self, optimizer: OptimizerLike) -> None:
        """Sum the replicas' gradients before the optimizer sees them.

        Keras clips and checks overflow per replica, and weighs unequal batches equally.
        """
        apply = optimizer.apply

        def reduced(gradients: Any, trainable_variables: Any = None) -> Any:
            context = tf.distribute.get_replica_context()
            # Older Keras would make its variables within the step's graph, where that fails.
            if not optimizer.built:
                with tf.init_scope():
                    optimizer.build(list(trainable_variables))
            present = [gradient for gradient in gradients if gradient is not None]
            if not self._as_written:
                own = self._rows.get(_replica())
                if own is None or not _in_this_graph(own):
                    own = tf.constant(1.0)
                share = own / context.all_reduce("SUM", own)
                present = [_scaled(gradient, share) for gradient in present]
            sums = iter(context.all_reduce("SUM", present) if present else ())
            summed = [None if gradient is None else next(sums) for gradient in gradients]
            return apply(summed, trainable_variables)

        keras_private.set_attribute(optimizer, "apply", reduced)


def _replica() -> Any:
    return tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group).item()


def _in_this_graph(tensor: Any) -> bool:
    return not tf.is_symbolic_tensor(tensor) or tensor.graph is tf.compat.v1.get_default_graph()


def _scaled(gradient: Any, share: Any) -> Any:
    """Return the product. It is zero for a replica without rows, whose gradient can be NaN."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(
            _scaled(gradient.values, share), gradient.indices, gradient.dense_shape
        )
    return tf.math.multiply_no_nan(gradient, tf.cast(share, gradient.dtype))
