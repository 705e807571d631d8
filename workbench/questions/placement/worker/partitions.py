"""Read the graphs into which TensorFlow cuts a step for its devices."""

import collections
import math
import re
from typing import Any

import tensorflow as tf

from workbench.capture.state import variables_of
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
_NOT_COMPUTING = _BOOKKEEPING | {"Const", "Identity"}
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
    iterator = iter(model.distribute_strategy.experimental_distribute_dataset(batches))
    model.make_train_function(force=True)
    with tensorflow_private.recorded_graphs() as functions:
        setup.strategy.step_from_here(model, iterator)
    notes = setup.readback.without_effect()
    if model.run_eagerly or not functions:
        notes.append("The model runs eagerly, so there is no graph to cut.")
        return Partitions([], [], [], notes)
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
        """Return the node as it was traced, or None.

        Inlining a function puts its call's name before the names of its operations.
        """
        is_inlined = re.search(r"PartitionedCall|cond|while", name.rpartition("/")[0])
        while is_inlined and name and name not in self._traced:
            name = name.partition("/")[2]
        return self._traced.get(name)

    def loads(self, model: ModelLike, scopes: Scopes) -> list[DeviceLoad]:
        nodes = collections.defaultdict(list)
        for node in self._nodes.values():
            nodes[self._short(node.device)].append(node)
        variables: dict[str, dict[str, int]] = collections.defaultdict(dict)
        for variable in model.weights + variables_of(model)["optimizer"]:
            size = math.prod(variable.shape) * variable.value.dtype.size
            for device in tensorflow_private.variable_devices(variable.value):
                variables[self._short(device)][variable.path] = size
        loads = []
        for device in sorted(nodes | variables):
            counts = collections.Counter(n.op for n in nodes[device] if n.op not in _BOOKKEEPING)
            owners = {scopes.owner(node.name) for node in nodes[device] if _computes(node)}
            load = DeviceLoad(
                name=device,
                operations=dict(counts.most_common()),
                variables=variables[device],
                layers=[
                    layer.name
                    for layer in model.layers
                    if owners.intersection(keras_private.all_layers(layer))
                ],
            )
            loads.append(load)
        return loads

    def transfers(self) -> list[Transfer]:
        found = []
        for node in self._nodes.values():
            if node.op in _SENDS and self._sends_data(node):
                found.append(self._send(node))
            elif node.op.startswith("Collective"):
                found.append(self._collective(node))
        return sorted(found, key=lambda transfer: -(transfer.bytes or 0))

    def _sends_data(self, node: Any) -> bool:
        tensor = node.input[0]
        # A control edge crosses as an empty constant, under a name that TensorFlow generates.
        if re.search(r"/_\d+$", tensor) and self._nodes[tensor].op == "Const":
            return False
        return bool(_dtype(node) != tf.resource)

    def _send(self, node: Any) -> Transfer:
        return Transfer(
            source=self._short(node.attr["send_device"].s.decode()),
            target=self._short(node.attr["recv_device"].s.decode()),
            tensor=node.input[0],
            bytes=self._bytes(node.input[0], _dtype(node)),
        )

    def _collective(self, node: Any) -> Transfer:
        source = self._short(node.device)
        if "Recv" in node.op:
            target = source
            source = "other workers"
            size = self._bytes(node.name, _dtype(node))
        else:
            target = "other workers" if self._with_tasks else "all devices"
            size = self._bytes(node.input[0], _dtype(node))
        return Transfer(
            source=source, target=target, tensor=node.name, bytes=size, collective=node.op
        )

    def _bytes(self, tensor: str, dtype: Any) -> int | None:
        if dtype in (tf.string, tf.variant):
            return None
        name, _, output = tensor.partition(":")
        index = int(output or 0)
        shapes = self._shapes.get(name, [])
        if index < len(shapes) and shapes[index].is_fully_defined():
            return int(shapes[index].num_elements() * dtype.size)
        # Partitioning can add a node of its own between a tensor and its Send.
        node = self._nodes.get(name)
        if node and node.op in _KEEP_SHAPE and node.input:
            return self._bytes(node.input[0], dtype)
        return None

    def fallbacks(self) -> list[Fallback]:
        moved = collections.defaultdict(list)
        for node in self._nodes.values():
            traced = self._as_traced(node.name)
            follows_its_variable = "Variable" in node.op or "Resource" in node.op
            if not traced or node.op in _BOOKKEEPING or follows_its_variable:
                continue
            asked = tf.DeviceSpec.from_string(traced.device)
            given = tf.DeviceSpec.from_string(node.device)
            if asked.device_type and given.make_merged_spec(asked) != given:
                moved[self._short(traced.device), self._short(node.device)].append(node.name)
        return [
            Fallback(asked=asked, given=given, operations=names)
            for (asked, given), names in moved.items()
        ]


def _computes(node: Any) -> bool:
    return node.op not in _NOT_COMPUTING and "Variable" not in node.op


def _dtype(node: Any) -> Any:
    return tf.as_dtype(node.attr["T"].type)
