"""Move maps behind the batch stage, if they give the same results on whole batches."""

import itertools
import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
import tensorflow as tf

from workbench.capture.building import build, then
from workbench.capture.stages import Stage, batch_stages, linked
from workbench.compat.datasets import Opaque
from workbench.compat.tensorflow_private import is_draw, nodes_of, traced
from workbench.worker.pipeline import behaviour, samples, spread
from workbench.worker.rewrites.proof import Unproven, failing_as

_ROWS = 13  # hardly a size of anything else, so an axis of this size is the batch's
_BATCHES = 10
_SECONDS = 0.15
# The quantiles that stand in for a map's random draws, in turn. The ends reach rare branches.
_QUANTILES = ((0.001,), (0.999,), (0.3, 0.7), (0.7, 0.3))
# A map can move past these stages.
_PASSABLE = {"shuffle", "repeat", "prefetch", "options", "take", "skip", "assert_cardinality"}
_UNIFORM_OPS = {"RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2"}
_INTEGER_OPS = {"RandomUniformInt", "StatelessRandomUniformInt", "StatelessRandomUniformIntV2"}
_NORMAL_OPS = {
    "RandomStandardNormal",
    "TruncatedNormal",
    "StatelessRandomNormal",
    "StatelessRandomNormalV2",
}


def batch_stage(pipeline: Stage) -> Stage:
    """Return the stage that sets the batch size. Call it only if `movable_maps` has found any."""
    return batch_stages(pipeline)[0]


def movable_maps(pipeline: Stage) -> list[Stage]:
    """Return the maps that can move behind the batch stage, nearest first."""
    batches = batch_stages(pipeline)
    if not batches or batches[0] not in pipeline.chain():  # joined branches have their own
        return []
    if batches[0].kind != "batch" or "padded_shapes" in batches[0].arguments:
        return []
    maps = []
    for stage in reversed(batches[0].chain()[:-1]):
        if stage.kind == "map":
            maps.append(stage)
        elif stage.kind not in _PASSABLE:
            break
    return maps


def moved_behind_batch(pipeline: Stage, old: list[Stage], new: list[Stage]) -> Stage:
    """Return the pipeline without the stages `old`, and with `new` after its batch stage."""
    chain = [stage for stage in pipeline.chain() if stage not in old]
    after = chain.index(batch_stage(pipeline)) + 1
    return linked(chain[:after] + new + chain[after:])


def require_same_on_batches(stage: Stage) -> None:
    """Raise Unproven unless the map does to a batch what it does to each of its examples."""
    assert stage.input
    if stage.calls_python and behaviour.of_stage(stage, _SECONDS).is_random:
        raise Unproven(f"the {stage.name} draws in Python, and would draw once for a whole batch")
    sample = spread.repeatable_sample(stage.input, _BATCHES * _ROWS, _SECONDS, least=_ROWS)
    count = _ROWS * math.ceil(samples.count_all(sample) / _ROWS)
    examples = then(then(sample, "repeat"), "take", count=count)
    map_first = then(stage.after(examples), "batch", batch_size=_ROWS)
    with failing_as(f"the {stage.name} fails on a batch"):
        # The map must also trace for batches whose size is not known.
        build(stage.after(then(examples, "batch", batch_size=_ROWS)))
        batch_first = stage.after(then(examples, "batch", batch_size=_ROWS, drop_remainder=True))
        orders = [build(map_first), build(batch_first)]
        if _checked_draws(batch_first):
            pairs = [[_with_fixed_draws(order, each) for order in orders] for each in _QUANTILES]
        else:
            pairs = [orders]
        if not all(same_elements(*pair) for pair in pairs):
            raise Unproven(f"the {stage.name} gives other results on a batch than on its examples")


def same_elements(first: Any, second: Any) -> bool:
    """Return whether two datasets give the same elements, up to rounding."""
    old = tf.nest.flatten(list(first), expand_composites=True)
    new = tf.nest.flatten(list(second), expand_composites=True)
    return len(old) == len(new) and all(map(_are_close, old, new))


def _are_close(old: Any, new: Any) -> bool:
    if old.shape != new.shape:
        return False
    if np.asarray(old).dtype.kind == "f":
        return np.allclose(old, new, rtol=1e-4, atol=1e-5, equal_nan=True)
    return np.array_equal(old, new)


def _checked_draws(stage: Stage) -> list[Any]:
    """Return the random operations of a map on batches. Each must draw for every example."""
    assert stage.input
    graph = traced(stage.function, build(stage.input).element_spec)
    draws = [op for op in graph.get_operations() if is_draw(op.type)]
    # The shape of a draw within a branch or a loop cannot be told.
    has_nested = sum(is_draw(node.op) for node in nodes_of(graph)) > len(draws)
    shapes = [op.outputs[0].shape for op in draws]
    if has_nested or not all(shape.rank and shape[0] == _ROWS for shape in shapes):
        raise Unproven(
            f"the {stage.name} would draw once for a whole batch, and not for each example"
        )
    return draws


def _with_fixed_draws(dataset: Any, quantiles: Sequence[float]) -> Any:
    """Return the dataset with constants for its random numbers, so that it can be compared."""
    graph = tf.compat.v1.GraphDef.FromString(Opaque(dataset).graph())
    for function in graph.library.function:
        draws = [node for node in function.node_def if is_draw(node.op)]
        draws.sort(key=lambda node: node.name)
        for node, quantile in zip(draws, itertools.cycle(quantiles)):
            _fix_draw(function, node, quantile)
    return Opaque.from_graph(graph.SerializeToString(), dataset.element_spec).dataset


def _fix_draw(function: Any, node: Any, quantile: float) -> None:
    """Turn a random node of a FunctionDef into a `Fill` with this quantile of its distribution."""
    if node.op not in _UNIFORM_OPS | _NORMAL_OPS | _INTEGER_OPS:
        raise Unproven(f"the random operation {node.op} cannot be compared on batches")
    inputs = [name for name in node.input if not name.startswith("^")]  # without control inputs
    dtype = node.attr["Tout" if "Tout" in node.attr else "dtype"].type
    shape_dtype = node.attr["Tshape" if "Tshape" in node.attr else "T"].type

    def add_node(op: str, output: str, *operands: str, **dtypes: int) -> str:
        name = f"{node.name}/fixed{len(function.node_def)}"
        added = function.node_def.add(name=name, op=op, input=operands)
        for attribute, value in dtypes.items():
            added.attr[attribute].type = value
        return f"{name}:{output}:0"

    def add_constant(value: float, dtype: int) -> str:
        output = add_node("Const", "output", dtype=dtype)
        tensor = tf.make_tensor_proto(value, tf.as_dtype(dtype))
        function.node_def[-1].attr["value"].tensor.CopyFrom(tensor)
        return output

    if node.op in _INTEGER_OPS:  # minval + int((maxval - minval) * quantile)
        double = tf.float64.as_datatype_enum
        minval, maxval = inputs[-2:]
        span = add_node("Sub", "z", maxval, minval, T=dtype)
        span = add_node("Cast", "y", span, SrcT=dtype, DstT=double)
        offset = add_node("Mul", "z", span, add_constant(quantile, double), T=double)
        offset = add_node("Cast", "y", offset, SrcT=double, DstT=dtype)
        value = add_node("AddV2", "z", minval, offset, T=dtype)
    elif node.op in _NORMAL_OPS:
        value = add_constant(NormalDist().inv_cdf(quantile), dtype)
    else:
        value = add_constant(quantile, dtype)
    node.op = "Fill"
    node.input[:] = [inputs[0], value]
    node.attr.clear()
    node.attr["T"].type = dtype
    node.attr["index_type"].type = shape_dtype
