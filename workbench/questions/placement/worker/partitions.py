"""Read the graphs into which TensorFlow cuts a step for its devices."""

import collections
import math
import re
from typing import Any

import tensorflow as tf

from workbench.capture.state import make_variables
from workbench.compat import keras_private, tensorflow_private
from workbench.compat.interfaces import ModelLike
from workbench.protocol.job import Job
from workbench.questions.placement.calls import Partitions, ReadPartitions
from workbench.questions.placement.record import DeviceLoad, Fallback, Transfer
from workbench.worker.pipeline.samples import without_waits
from workbench.worker.scopes import Scopes
from workbench.worker.setup import Setup
from workbench.worker.strategies.cluster import join

_SENDS = frozenset({"_Send", "_HostSend"})
_BOOKKEEPING = _SENDS | {
    "_Recv",
    "_HostRecv",
    "_Arg",
    "_Retval",
    "_DeviceArg",
    "_DeviceRetval",
    "NoOp",
}
_KEEP_SHAPE = frozenset({"Identity", "Switch", "Merge"})


@ReadPartitions.handler
def read_partitions(job: Job[Partitions], _: ReadPartitions) -> Partitions:
    setup = Setup(job.workload, job.config, cluster=join(job))
    setup.seed_pipeline()
    model = setup.apply().model
    model.steps_per_execution = 1
    scopes = Scopes()
    batches = keras_private.batches(setup.feed(setup.pipeline and without_waits(setup.pipeline)))
    setup.strategy.prepare(batches.element_spec)
    if setup.strategy.replicas > 1 and not setup.strategy.in_processes:
        make_variables(model, batches.element_spec)
    iterator = iter(model.distribute_strategy.experimental_distribute_dataset(batches))
    model.make_train_function(force=True)
    with tensorflow_private.recorded_graphs() as functions:
        setup.strategy.step_from_here(model, iterator)
    notes = setup.readback.without_effect()
    if model.run_eagerly or not functions:
        return Partitions(
            [], [], [], [*notes, "The model runs eagerly, so there is no graph to cut."]
        )
    if model.jit_compile:
        notes.append("XLA compiles the step into one operation.")
    if setup.strategy.seed is not None:
        notes.append("This is the chief's graph. Every other worker has one like it.")
    step = max(
        functions, key=lambda function: sum(len(graph.node) for graph in function.partition_graphs)
    )
    graphs = _Graphs(step, setup.strategy.in_processes)
    return Partitions(graphs.loads(model, scopes), graphs.transfers(), graphs.fallbacks(), notes)


class _Graphs:
    def __init__(self, function: Any, with_tasks: bool) -> None:
        self._with_tasks = with_tasks
        self._nodes = {
            node.name: node for graph in function.partition_graphs for node in graph.node
        }
        traced = function.pre_optimization_graph
        inner = [node for called in traced.library.function for node in called.node_def]
        self._traced = {node.name: node for node in (*inner, *traced.node)}
        self._shapes = tensorflow_private.inferred_shapes(function.post_optimization_graph)

    def _short(self, device: str) -> str:
        spec = tf.DeviceSpec.from_string(device)
        task = f"{spec.job} {spec.task} " if self._with_tasks and spec.job else ""
        return f"{task}{(spec.device_type or 'CPU').upper()}:{spec.device_index or 0}"

    def _as_traced(self, name: str) -> Any:
        """The node as it was traced.

        Inlining a function puts its call's name before the names of its operations.
        """
        parts = name.split("/")
        inlined = any(re.search(r"PartitionedCall|cond|while", part) for part in parts[:-1])
        names = ["/".join(parts[start:]) for start in range(len(parts))] if inlined else [name]
        return next((self._traced[name] for name in names if name in self._traced), None)

    def loads(self, model: ModelLike, scopes: Scopes) -> list[DeviceLoad]:
        operations: dict[str, collections.Counter[str]] = collections.defaultdict(
            collections.Counter
        )
        for node in self._nodes.values():
            operations[self._short(node.device)].update(
                [] if node.op in _BOOKKEEPING else [node.op]
            )
        variables: dict[str, dict[str, int]] = collections.defaultdict(dict)
        layers: dict[str, list[str]] = collections.defaultdict(list)
        held = [
            variable
            for optimizer in keras_private.all_optimizers(model)
            for variable in optimizer.variables
        ]
        for variable in (*model.weights, *held):
            for device in tensorflow_private.variable_devices(variable.value):
                variables[self._short(device)][variable.path] = (
                    math.prod(variable.shape) * variable.value.dtype.size
                )
        owned = [(node, scopes.owner(node.name)) for node in self._nodes.values()]
        for layer in model.layers:
            parts = set(keras_private.all_layers(layer))
            own = [node for node, owner in owned if owner in parts]
            computing = [
                node for node in own if node.op not in _BOOKKEEPING | {"Const", "Identity"}
            ]
            computing = [node for node in computing if "Variable" not in node.op]
            for device in dict.fromkeys(self._short(node.device) for node in computing):
                layers[device].append(layer.name)
        counts = {
            name: dict(operations[name].most_common()) for name in sorted({*operations, *variables})
        }
        return [
            DeviceLoad(name=d, operations=counts[d], variables=variables[d], layers=layers[d])
            for d in counts
        ]

    def transfers(self) -> list[Transfer]:
        found = []
        for node in self._nodes.values():
            if node.op in _SENDS:
                source, target = (
                    self._short(node.attr[end].s.decode()) for end in ("send_device", "recv_device")
                )
                dtype, tensor = tf.as_dtype(node.attr["T"].type), node.input[0]
                # A control edge crosses as an empty constant, under a name that TensorFlow
                # generates.
                generated = re.search(r"ctrl/_\d+$|/_\d+$", tensor)
                is_control_edge = generated and self._nodes[tensor.partition(":")[0]].op == "Const"
                if not is_control_edge and dtype != tf.resource:
                    size = self._bytes(tensor, dtype)
                    found.append(Transfer(source=source, target=target, tensor=tensor, bytes=size))
            elif node.op.startswith("Collective"):
                own, receives = self._short(node.device), "Recv" in node.op
                size = self._bytes(
                    node.name if receives else node.input[0], tf.as_dtype(node.attr["T"].type)
                )
                peers = "other workers" if receives or self._with_tasks else "all devices"
                source, target = (peers, own) if receives else (own, peers)
                found.append(
                    Transfer(
                        source=source,
                        target=target,
                        tensor=node.name,
                        bytes=size,
                        collective=node.op,
                    )
                )
        return sorted(found, key=lambda transfer: -(transfer.bytes or 0))

    def _bytes(self, tensor: str, dtype: Any) -> int | None:
        elements = self._elements(tensor)
        return (
            None
            if elements is None or dtype in (tf.string, tf.variant)
            else elements * int(dtype.size)
        )

    def _elements(self, tensor: str) -> int | None:
        name, _, output = tensor.partition(":")
        shapes, node = self._shapes.get(name, []), self._nodes.get(name)
        if (
            len(shapes) > int(output or 0)
            and (known := shapes[int(output or 0)].num_elements()) is not None
        ):
            return int(known)
        # Partitioning can add a node of its own between a tensor and its Send.
        return (
            self._elements(node.input[0])
            if node and node.op in _KEEP_SHAPE and node.input
            else None
        )

    def fallbacks(self) -> list[Fallback]:
        moved = collections.defaultdict(list)
        for node in self._nodes.values():
            traced = self._as_traced(node.name)
            follows_its_variable = "Variable" in node.op or "Resource" in node.op
            if (
                traced
                and traced.device
                and node.op not in _BOOKKEEPING
                and not follows_its_variable
            ):
                asked, given = (
                    tf.DeviceSpec.from_string(device) for device in (traced.device, node.device)
                )
                if asked.device_type and given.make_merged_spec(asked) != given:
                    moved[self._short(traced.device), self._short(node.device)].append(node.name)
        return [
            Fallback(asked=asked, given=given, operations=names)
            for (asked, given), names in moved.items()
        ]
