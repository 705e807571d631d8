"""Asynchronous training.

The variables live on parameter servers, and ClusterCoordinator hands batches to the workers.
"""

import collections
import math
from typing import Any

import keras
import tensorflow as tf

from workbench.capture.describe import optimizers_of
from workbench.capture.state import make_variables, variables_of
from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike, VariableLike
from workbench.protocol.messages import Readback
from workbench.worker.feed import rows
from workbench.worker.strategies.base import StepFunction, Strategy, train_with
from workbench.worker.strategies.cluster import Cluster
from workbench.worker.strategies.pins import move, update_beside_variables
from workbench.worker.strategies.split_step import SplitStep, of_any_length, refuse_if_eager

_WRITING = ("Assign", "Resource", "If", "While", "StatefulPartitionedCall")


class ParameterServer(Strategy):
    in_processes = True
    xla_obstacle = "XLA cannot read variables on another machine"

    def __init__(self, cluster: Cluster) -> None:
        strategy = tf.distribute.ParameterServerStrategy(cluster.resolver())
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        self._servers = [
            f"/job:ps/task:{index}/device:CPU:0" for index in range(cluster.hosts.servers)
        ]
        self.replicas = cluster.hosts.workers
        self._under_way: collections.deque[Any] = collections.deque()
        self._logs: Any = None
        self._closure: Any = None
        with tf.device(self._servers[0]):
            self.counts = tf.Variable(tf.zeros(2, tf.int64), trainable=False)
            self._updates = tf.Variable(0, dtype=tf.int64, trainable=False)
            self._total_staleness = tf.Variable(0, dtype=tf.int64, trainable=False)

    def adopt(self, model: ModelLike, readback: Readback) -> None:
        self._model = model
        # Workers would race for the optimizer's accumulators, so each sums its own batches.
        self._accumulate = 1
        for optimizer in optimizers_of(model).values():
            self._accumulate = max(self._accumulate, optimizer.gradient_accumulation_steps or 1)
            updates = int(optimizer.iterations.numpy())
            optimizer.gradient_accumulation_steps = None
            keras_private.set_updates(optimizer, updates)
        self._steps = model.steps_per_execution
        model.steps_per_execution = self._accumulate * math.ceil(self._steps / self._accumulate)
        # Keras reads, adds and writes back, which loses what another worker adds meanwhile.
        keras.Variable.assign_add = _add_in_place
        keras.Variable.assign_sub = _subtract_in_place
        train_with(model, self._train_function)

    def prepare(self, spec: Any) -> None:
        if self._closure:
            return
        model = self._model
        self._spec = of_any_length(spec)
        refuse_if_eager(model)
        make_variables(model, self._spec)
        self._move_to_servers(model)
        self._split = SplitStep(model, self._spec) if self._accumulate > 1 else None
        serialized_batches = tf.TensorSpec([None, None], tf.string)
        train = tf.function(self._train, autograph=False)
        self._closure = train.get_concrete_function(serialized_batches)

    def _move_to_servers(self, model: ModelLike) -> None:
        """Spread the weights evenly over the servers, and give the first all other variables."""
        held = dict.fromkeys(self._servers, 0)
        for variable in sorted(model.weights, key=lambda variable: -math.prod(variable.shape)):
            server = min(held, key=held.__getitem__)
            held[server] += math.prod(variable.shape)
            move(model, [variable], server)
        for variables in variables_of(model).values():
            others = [variable for variable in variables if "job:ps" not in variable.value.device]
            move(model, others, self._servers[0])
        update_beside_variables(model)

    def _train_function(self) -> StepFunction:
        read = tf.function(self._read, autograph=False)

        def function(iterator: Any) -> Any:
            self.prepare(iterator.element_spec)
            batches = read(iterator, tf.constant(self._model.steps_per_execution))
            if not batches.shape[0]:
                raise StopIteration
            self._under_way.append(self._coordinator.schedule(self._closure, args=(batches,)))
            # A queue keeps every worker busy.
            while len(self._under_way) > 2 * self.replicas or self._logs is None:
                self._logs = self._under_way.popleft().fetch()
            return self._logs

        return function

    def _read(self, iterator: Any, count: Any) -> Any:
        """Return up to `count` batches, serialized so that unequal shapes fit in one tensor.

        The chief reads the data, so that any source works and each example is seen once.
        """

        def body(index: Any, _: Any, read: Any) -> Any:
            batch = iterator.get_next_as_optional()

            def add() -> Any:
                parts = tf.nest.flatten(batch.get_value(), expand_composites=True)
                serialized = [tf.io.serialize_tensor(part) for part in parts]
                return index + 1, True, read.write(index, tf.stack(serialized))

            return tf.cond(batch.has_value(), add, lambda: (index, False, read))

        width = len(tf.nest.flatten(self._spec, expand_composites=True))
        start = (0, True, tf.TensorArray(tf.string, 0, dynamic_size=True, element_shape=[width]))
        _, _, read = tf.while_loop(lambda index, more, _: more & (index < count), body, start)
        return read.stack()

    def _parse(self, serialized: Any) -> Any:
        parts = [
            tf.ensure_shape(tf.io.parse_tensor(serialized[index], spec.dtype), spec.shape)
            for index, spec in enumerate(tf.nest.flatten(self._spec, expand_composites=True))
        ]
        return tf.nest.pack_sequence_as(self._spec, parts, expand_composites=True)

    def _train(self, batches: Any) -> Any:
        """Train on serialized batches. A worker runs this."""
        size = self._accumulate
        logs = self._update(batches[:size])
        if self._model.steps_per_execution > size:
            _, logs = tf.while_loop(
                lambda first, _: first < tf.shape(batches)[0],
                lambda first, _: (first + size, self._update(batches[first : first + size])),
                (size, logs),
                parallel_iterations=1,
            )
        return logs

    def _update(self, batches: Any) -> Any:
        """Make one update from the batches, and count the updates that others make meanwhile."""
        graph = tf.compat.v1.get_default_graph()
        updates_before = self._updates.read_value()
        first = len(graph.get_operations())
        with tf.control_dependencies([updates_before]):
            if self._split:
                examples, logs = self._accumulated(self._split, batches)
            else:
                batch = self._parse(batches[0])
                examples = rows(batch)
                logs = self._model.train_step(batch)
        writes = [op for op in graph.get_operations()[first:] if op.type.startswith(_WRITING)]
        with tf.control_dependencies(writes):
            self._total_staleness.assign_add(self._updates.assign_add(1) - 1 - updates_before)
            self.counts.assign_add([examples, tf.shape(batches, tf.int64)[0]])
        return tf.nest.map_structure(tf.convert_to_tensor, logs)

    def _accumulated(self, split: SplitStep, batches: Any) -> tuple[Any, Any]:
        def add_batch(index: Any, total: Any, examples: Any, _: Any) -> Any:
            batch = self._parse(batches[index])
            gradient, logs = split.trace(0)(batch)
            count = rows(batch)
            return index + 1, total + gradient * tf.cast(count, tf.float32), examples + count, logs

        start = add_batch(tf.constant(0), 0.0, 0, None)
        _, total, examples, logs = tf.while_loop(
            lambda index, *_: index < tf.shape(batches)[0], add_batch, start
        )
        split.apply(total / tf.cast(examples, tf.float32))
        return examples, logs

    def step_from_here(self, model: ModelLike, iterator: Any) -> None:
        batches = self._read(iterator, self._accumulate)
        if self._accumulate == 1:
            # With this batch's own spec, every shape in the graph is known.
            self._spec = tf.nest.map_structure(tf.type_spec_from_value, self._parse(batches[0]))

        def on_worker(batches: Any) -> Any:
            with tf.device("/job:worker/task:0/device:CPU:0"):
                return self._train(batches)

        tf.function(on_worker, autograph=False)(batches)

    def settings(self) -> dict[str, Any]:
        return {
            "strategy": "parameter_server",
            "replicas": self.replicas,
            "device": None,
            "accumulate": self._accumulate,
            "steps_per_execution": self._steps,
        }

    def synchronise(self) -> None:
        self._coordinator.join()
        while self._under_way:
            self._logs = self._under_way.popleft().fetch()

    def staleness(self) -> float | None:
        updates = int(self._updates)
        return int(self._total_staleness) / updates if updates else None


def _add_in_place(variable: VariableLike, value: Any) -> Any:
    return variable.value.assign_add(tf.cast(value, variable.dtype))


def _subtract_in_place(variable: VariableLike, value: Any) -> Any:
    return variable.value.assign_sub(tf.cast(value, variable.dtype))
