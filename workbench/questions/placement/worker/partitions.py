"""Read the graphs into which TensorFlow cuts a step for its devices."""

import collections
import math
import re
from typing import Any

import tensorflow as tf

from workbench.capture.state import make_variables
from workbench.compat import keras_private, tensorflow_private
from workbench.protocol.job import Job
from workbench.questions.placement.calls import Partitions, ReadPartitions
from workbench.questions.placement.record import DeviceLoad, Fallback, Transfer
from workbench.worker.pipeline.samples import without_waits
from workbench.worker.setup import Setup
from workbench.worker.strategies.cluster import join

_SENDS = frozenset({"_Send", "_HostSend"})
_BOOKKEEPING = _SENDS | {"_Recv", "_HostRecv", "_Arg", "_Retval", "_DeviceArg", "_DeviceRetval", "NoOp"}
_KEEP_SHAPE = frozenset({"Identity", "Switch", "Merge"})


@ReadPartitions.handler
def read_partitions(job: Job[Partitions], _: ReadPartitions) -> Partitions:
    setup = Setup(job.workload, job.config, cluster=join(job))
    setup.draw_alike()
    model = setup.apply().model
    model.steps_per_execution = 1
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
        return Partitions([], [], [], [*notes, "The model runs eagerly, so there is no graph to cut."])
    if model.jit_compile:
        notes.append("XLA compiles the step into one operation.")
    if setup.strategy.seed is not None:
        notes.append("This is the chief's graph. Every other worker has one like it.")
    step = max(functions, key=lambda function: sum(len(graph.node) for graph in function.partition_graphs))
    graphs = _Graphs(step, setup.strategy.in_processes)
    return Partitions(graphs.loads(model), graphs.transfers(), graphs.fallbacks(), notes)


class _Graphs:
    def __init__(self, function: Any, with_tasks: bool) -> None:
        self._with_tasks = with_tasks
        self._nodes = {node.name: node for graph in function.partition_graphs for node in graph.node}
        traced = function.pre_optimization_graph
        inner = [node for called in traced.library.function for node in called.node_def]
        self._traced = {node.name: node for node in (*inner, *traced.node)}
        self._shapes = tensorflow_private.inferred_shapes(function.post_optimization_graph)

    def _short(self, device: str) -> str:
        spec = tf.DeviceSpec.from_string(device)
        task = f"{spec.job} {spec.task} " if self._with_tasks and spec.job else ""
        return f"{task}{(spec.device_type or 'CPU').upper()}:{spec.device_index or 0}"

    def _as_traced(self, name: str) -> Any:
        """A function's operations get its call's name before theirs when it is inlined."""
        parts = name.split("/")
        names = ("/".join(parts[start:]) for start in range(len(parts)))
        inlined = any(re.search(r"PartitionedCall|cond|while", part) for part in parts[:-1])
        return (
            next((self._traced[name] for name in names if name in self._traced), None)
            if inlined
            else self._traced.get(name)
        )

    def loads(self, model: Any) -> list[DeviceLoad]:
        operations: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for node in self._nodes.values():
            operations[self._short(node.device)].update([node.op] * (node.op not in _BOOKKEEPING))
        variables: dict[str, dict[str, int]] = collections.defaultdict(dict)
        layers: dict[str, list[str]] = collections.defaultdict(list)
        held = [variable for optimizer in keras_private.all_optimizers(model) for variable in optimizer.variables]
        for variable in (*model.weights, *held):
            for device in tensorflow_private.variable_devices(variable.value):
                variables[self._short(device)][variable.path] = math.prod(variable.shape) * variable.value.dtype.size
        for layer in model.layers:
            own = [node for node in self._nodes.values() if f"/{layer.name}/" in f"/{node.name}"]
            computing = [node for node in own if node.op not in _BOOKKEEPING | {"Const", "Identity"}]
            computing = [node for node in computing if "Variable" not in node.op]
            for device in dict.fromkeys(self._short(node.device) for node in computing):
                layers[device].append(layer.name)
        return [
            DeviceLoad(
                name=name,
                operations=dict(operations[name].most_common()),
                variables=variables[name],
                layers=layers[name],
            )
            for name in sorted({*operations, *variables})
        ]

    def transfers(self) -> list[Transfer]:
        found = []
        for node in self._nodes.values():
            if node.op in _SENDS:
                ends = (self._short(node.attr[end].s.decode()) for end in ("send_device", "recv_device"))
                dtype, tensor = tf.as_dtype(node.attr["T"].type), node.input[0]
                # A control edge crosses as an empty constant.
                is_signal = (
                    re.search(r"ctrl/_\d+$|/_\d+$", tensor) and self._nodes[tensor.partition(":")[0]].op == "Const"
                )
                if not is_signal and dtype != tf.resource:
                    found.append(
                        Transfer(source=next(ends), target=next(ends), tensor=tensor, bytes=self._bytes(tensor, dtype))
                    )
            elif node.op.startswith("Collective"):
                own, receives = self._short(node.device), "Recv" in node.op
                size = self._bytes(node.name if receives else node.input[0], tf.as_dtype(node.attr["T"].type))
                source, target = (
                    ("other workers", own)
                    if receives
                    else (own, "other workers" if self._with_tasks else "all devices")
                )
                found.append(Transfer(source=source, target=target, tensor=node.name, bytes=size, collective=node.op))
        return sorted(found, key=lambda transfer: -(transfer.bytes or 0))

    def _bytes(self, tensor: str, dtype: Any) -> int | None:
        elements = self._elements(tensor)
        return None if elements is None or dtype in (tf.string, tf.variant) else elements * int(dtype.size)

    def _elements(self, tensor: str) -> int | None:
        name, _, output = tensor.partition(":")
        shapes, node = self._shapes.get(name, []), self._nodes.get(name)
        if len(shapes) > int(output or 0) and (known := shapes[int(output or 0)].num_elements()) is not None:
            return int(known)
        # The cut can add a node of its own between a tensor and its Send.
        return self._elements(node.input[0]) if node and node.op in _KEEP_SHAPE and node.input else None

    def fallbacks(self) -> list[Fallback]:
        moved = collections.defaultdict(list)
        for node in self._nodes.values():
            traced = self._as_traced(node.name)
            follows_its_variable = "Variable" in node.op or "Resource" in node.op
            if traced and traced.device and node.op not in _BOOKKEEPING and not follows_its_variable:
                asked, given = (tf.DeviceSpec.from_string(device) for device in (traced.device, node.device))
                if asked.device_type and given.make_merged_spec(asked) != given:
                    moved[self._short(traced.device), self._short(node.device)].append(node.name)
        return [Fallback(asked=asked, given=given, operations=names) for (asked, given), names in moved.items()]
