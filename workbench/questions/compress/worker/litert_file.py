"""What a LiteRT file holds: which operations have weights, of which layers, in how many bits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.compat import optional
from workbench.compat.interfaces import LayerLike, ModelLike
from workbench.questions.compress.worker import exporting

_BITS = {"FLOAT32": 32, "FLOAT16": 16, "INT8": 8, "UINT8": 8, "INT4": 4}


@dataclass
class WeightedOperation:
    """An operation that has a constant."""

    scope: str  # the names of its outputs
    layers: list[Any]
    size: int  # of its largest constant
    bits: int


def weighted_operations(converted: bytes, model: ModelLike) -> list[WeightedOperation]:
    found = [
        WeightedOperation(scope, exporting.layers_named_in(scope, model), *max(constants))
        for scope, constants in _constants(converted)
        if constants
    ]
    # An operation that gives an output bears the output's name, so its layer is known by the size
    # of its weight.
    named = {layer for operation in found for layer in operation.layers}
    unnamed = [layer for layer in exporting.parts_of(model) if layer not in named]
    for operation in found:
        fitting = [layer for layer in unnamed if operation.size in matrix_sizes(layer)]
        if fitting and not operation.layers:
            operation.layers.append(fitting[0])
            unnamed.remove(fitting[0])
    return found


def layer_bits(converted: bytes, model: ModelLike) -> dict[str, int]:
    """Return the width of each layer's largest weight, as the file holds it."""
    operations = weighted_operations(converted, model)
    bits = {}
    for layer in exporting.parts_of(model):
        own = [(each.size, each.bits) for each in operations if layer in each.layers]
        if own and layer.weights:
            _, bits[layer.name] = max(own)
    return bits


def has_width(converted: bytes, bits: int) -> bool:
    """Return whether some operation has its largest weight in so many bits."""
    return any(max(constants)[1] == bits for _, constants in _constants(converted) if constants)


def matrix_sizes(layer: LayerLike) -> list[int]:
    return [math.prod(weight.shape) for weight in layer.weights if len(weight.shape) > 1]


def _constants(converted: bytes) -> Iterator[tuple[str, list[tuple[int, int]]]]:
    """Yield the names of each operation's outputs, and the size and bits of each constant."""
    schema = optional.litert("schema_py_generated")
    widths = {getattr(schema.TensorType, name): bits for name, bits in _BITS.items()}
    file = schema.ModelT.InitFromPackedBuf(converted, 0)
    for graph in file.subgraphs:
        stored_as = {}  # for a tensor that is dequantized, the tensor in the file
        for operation in graph.operators:
            code = file.operatorCodes[operation.opcodeIndex]
            if schema.BuiltinOperator.DEQUANTIZE in (code.builtinCode, code.deprecatedBuiltinCode):
                stored_as[operation.outputs[0]] = operation.inputs[0]
                continue
            inputs = [graph.tensors[stored_as.get(i, i)] for i in operation.inputs if i >= 0]
            constants = [
                (1 if tensor.shape is None else int(np.prod(tensor.shape)), widths[tensor.type])
                for tensor in inputs
                if tensor.type in widths and _has_data(file.buffers[tensor.buffer])
            ]
            yield ";".join(graph.tensors[i].name.decode() for i in operation.outputs), constants


def _has_data(buffer: Any) -> bool:
    return buffer.size > 1 or (buffer.data is not None and len(buffer.data) > 0)
