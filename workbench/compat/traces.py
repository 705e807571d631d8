"""The graph that tf.data traced from a function: compare it, and run it in another process."""

import gc
import graphlib
import hashlib
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from workbench.compat.datasets import TracedFunction
from workbench.compat.tensorflow_private import context, nodes_in_definition, unconverted
from workbench.compat.versions import private
from workbench.errors import WorkloadError

_structure = private("tensorflow.python.data.util.structure")
_python_functions = private("tensorflow.python.ops.script_ops:_py_funcs")

_OWNERS = (tf.Variable, tf.saved_model.experimental.TrackableResource, tf.data.Dataset)
# Attributes that differ between two traces of the same code.
_INCIDENTAL = {"seed", "seed2", "token", "shared_name"}


def traced_again(trace: Any, function: Any) -> Any:
    """Trace `function` for the elements that `trace` was made for."""
    return TracedFunction(function, "Dataset.map()", input_structure=trace._input_structure)


def digest(trace: Any) -> str:
    """Return a digest of what the graph computes, whatever its nodes are called."""
    graph = trace.function.graph
    definition = graph.as_graph_def()
    library = {function.signature.name: function for function in definition.library.function}
    inputs = _numbered(tensor.op for tensor in graph.inputs)
    for value, placeholder in graph.captures:
        content = id(value) if _is_handle(value) else tf.io.serialize_tensor(value).numpy()
        inputs[placeholder.op.name] = _hashed(content)
    outputs = _names(graph.outputs)
    return _digest_of(definition.node, inputs, outputs, _names(graph.control_outputs), library)


def _names(parts: Iterable[Any]) -> list[str]:
    return [part.name for part in parts]


def _numbered(inputs: Iterable[Any]) -> dict[str, str]:
    return {part.name: str(place) for place, part in enumerate(inputs)}


def _is_handle(tensor: Any) -> bool:
    return tensor.dtype in (tf.resource, tf.variant)


def _digest_of(
    nodes: Any, inputs: dict[str, str], outputs: list[str], effects: Iterable[str], library: Any
) -> str:
    """Digest each node from those that it reads, beginning with the digests in `inputs`."""
    by_name = {node.name: node for node in nodes if node.name not in inputs}
    reads = {
        name: [edge for edge in node.input if not edge.startswith("^")]
        for name, node in by_name.items()
    }
    digests = dict(inputs)

    def of_edge(edge: str) -> str:
        name, _, output = edge.partition(":")
        return digests[name] + output

    sources = {name: [edge.partition(":")[0] for edge in edges] for name, edges in reads.items()}
    for name in graphlib.TopologicalSorter(sources).static_order():
        if node := by_name.get(name):
            digests[name] = _hashed(
                [node.op, *map(of_edge, reads[name]), *_attributes(node, library)]
            )
    return _hashed((list(map(of_edge, outputs)), sorted(map(of_edge, effects))))


def _attributes(node: Any, library: Any) -> Iterator[tuple[str, str]]:
    """Yield the name and a digest of each attribute that counts."""
    for key, value in sorted(node.attr.items()):
        if key.startswith("_") or key in _INCIDENTAL:
            continue
        if not _called(value):
            yield key, _hashed(value.SerializeToString(deterministic=True))
        for name in _names(_called(value)):
            function = library[name]
            inputs = _numbered(function.signature.input_arg)
            outputs = [function.ret[argument.name] for argument in function.signature.output_arg]
            effects = function.control_ret.values()
            yield key, _digest_of(function.node_def, inputs, outputs, effects, library)


def _called(attribute: Any) -> list[Any]:
    return [attribute.func] if attribute.HasField("func") else list(attribute.list.func)


def _hashed(value: object) -> str:
    return hashlib.sha256(value if isinstance(value, bytes) else repr(value).encode()).hexdigest()


def _handle_of(owner: Any) -> Any:
    if isinstance(owner, tf.data.Dataset):
        return tf.data.experimental.to_variant(owner)
    if isinstance(owner, tf.Variable):
        return owner.handle
    return getattr(owner, "resource_handle", owner)


class AsTraced:
    """Stands in for a function of a pipeline, and runs the graph that tf.data made of it."""

    def __init__(self, trace: Any, name: str) -> None:
        self.__name__ = name
        graph = trace.function.graph
        definition = graph.as_graph_def(add_shapes=True)
        self.definition = definition.SerializeToString()
        self.takes = trace._input_structure
        self.gives = trace.output_structure
        # The inputs are the element's parts, and then what the function captured.
        self.inputs = [tensor.op.name for tensor in graph.inputs]
        self.outputs = _names(graph.outputs)
        self.effects = _names(graph.control_outputs)
        self.captured = list(map(self.owner_of, graph.external_captures))
        tokens = [
            node.attr["token"].s.decode()
            for node in nodes_in_definition(definition)
            if "PyFunc" in node.op
        ]
        self.python = {token: _python_functions._funcs[token] for token in tokens}

    def owner_of(self, captured: Any) -> Any:
        """Return the variable, table or dataset behind a handle, since only that can be sent."""
        if not _is_handle(captured):
            return captured
        for each in gc.get_objects():
            if issubclass(type(each), _OWNERS) and id(captured) in map(id, vars(each).values()):
                return each
        raise self.refusal("it uses a variable, a table or a dataset that no longer exists")

    def refusal(self, reason: str) -> WorkloadError:
        return WorkloadError(
            f"The pipeline's function `{self.__name__}` reads a value that has changed since the"
            f" pipeline was built, and cannot run as it was traced: {reason}. Give each value a"
            " name of its own, and build it again."
        )

    @unconverted
    def __call__(self, *element: Any) -> Any:
        whole = element if type(self.takes) is tuple else element[0]
        parts = _structure.to_tensor_list(self.takes, whole)
        for part, spec in zip(parts, _structure.get_flat_tensor_specs(self.takes), strict=True):
            if not spec.shape.is_compatible_with(part.shape):
                raise self.refusal(
                    f"that was for the shape {spec.shape}, and it now gets {part.shape}"
                )
        parts += [tf.convert_to_tensor(_handle_of(owner)) for owner in self.captured]
        definition = self.for_this_process()
        used = {edge for node in definition.node for edge in node.input}
        inputs = {
            f"{name}:0": part for name, part in zip(self.inputs, parts, strict=True) if name in used
        }
        found = tf.graph_util.import_graph_def(definition, inputs, self.outputs + self.effects)
        with tf.control_dependencies(found[len(self.outputs) :]):
            outputs = [tf.identity(output) for output in found[: len(self.outputs)]]
        return _structure.from_tensor_list(self.gives, outputs)

    def for_this_process(self) -> Any:
        """Return the graph without its inputs, and with unused names for its functions."""
        whole = tf.compat.v1.GraphDef.FromString(self.definition)
        nodes = [node for node in whole.node if node.name not in self.inputs]
        definition = type(whole)(node=nodes, library=whole.library, versions=whole.versions)
        ending = f"_{uuid.uuid4().hex[:8]}"
        for node in nodes_in_definition(definition):
            node.attr.pop("_class", None)  # it may name an input
            for value in node.attr.values():
                for called in _called(value):
                    called.name += ending
            if "PyFunc" in node.op:
                token = node.attr["token"]
                token.s = _python_functions.insert(self.python[token.s.decode()]).encode()
        for function in definition.library.function:
            function.signature.name += ending
            context.context().add_function_def(function)
        return definition
