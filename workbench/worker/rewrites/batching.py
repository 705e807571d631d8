"""Move maps behind the batch stage, where they give the same results there."""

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
_BATCHES, _SECONDS = 10, 0.15
# Where a map's draws fall within their range, in turn. The ends take the branches that are rarely
# taken.
_FIXED_DRAWS = ((0.001,), (0.999,), (0.3, 0.7), (0.7, 0.3))
_PASSED = frozenset(
    {"shuffle", "repeat", "prefetch", "options", "take", "skip", "assert_cardinality"}
)
_UNIFORM = {"RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2"}
_NORMAL = {
    "RandomStandardNormal",
    "TruncatedNormal",
    "StatelessRandomNormal",
    "StatelessRandomNormalV2",
}
_WHOLE = {"RandomUniformInt", "StatelessRandomUniformInt", "StatelessRandomUniformIntV2"}


def maps_before_batch(pipeline: Stage) -> tuple[list[Stage], Stage | None]:
    """The maps that nothing but passing stages parts from the batch stage, the nearest first; and that stage."""
    chain = pipeline.chain()
    batch = next(
        (stage for stage in chain if stage.kind == "batch" and stage in batch_stages(pipeline)),
        None,
    )
    maps = []
    for stage in (
        reversed(chain[: chain.index(batch)])
        if batch and "padded_shapes" not in batch.arguments
        else ()
    ):
        if stage.kind != "map" and stage.kind not in _PASSED:
            break
        maps += [stage] if stage.kind == "map" else []
    return maps, batch


def moved_behind(pipeline: Stage, batch: Stage, old: list[Stage], new: list[Stage]) -> Stage:
    """The pipeline without the stages `old`, and with `new` after its batch stage."""
    chain = [stage for stage in pipeline.chain() if stage not in old]
    at = chain.index(batch) + 1
    return linked([*chain[:at], *new, *chain[at:]])


def require_same_on_batches(stage: Stage) -> None:
    """Raises Unproven unless the map does to a batch what it does to each of its examples."""
    assert stage.input
    if stage.calls_python and behaviour.of_stage(stage, _SECONDS).is_random:
        raise Unproven(f"the {stage.name} draws in Python, and would draw once for a whole batch")
    sample = spread.repeatable_sample(stage.input, _BATCHES * _ROWS, _SECONDS, least=_ROWS)
    rows = _ROWS * math.ceil(samples.count_all(sample) / _ROWS)
    supply = then(then(sample, "repeat"), "take", count=rows)
    each = then(stage.after(supply), "batch", batch_size=_ROWS)
    with failing_as(f"the {stage.name} fails on a batch"):
        whole = stage.after(then(supply, "batch", batch_size=_ROWS, drop_remainder=True))
        # The size of a batch is not always known.
        build(stage.after(then(supply, "batch", batch_size=_ROWS)))
        if not (drawn := _draws(whole)):
            pairs = [(build(each), build(whole))]
        elif not all(shape and shape[0] == _ROWS for shape in drawn):
            raise Unproven(
                f"the {stage.name} would draw once for a whole batch, and not for each example"
            )
        else:
            pairs = [
                (_with_draws(build(each), at), _with_draws(build(whole), at)) for at in _FIXED_DRAWS
            ]
        if not all(same_elements(*pair) for pair in pairs):
            raise Unproven(f"the {stage.name} gives other results on a batch than on its examples")


def same_elements(first: Any, second: Any) -> bool:
    old, new = (
        [part.numpy() for part in tf.nest.flatten(list(data), True)] for data in (first, second)
    )
    return len(old) == len(new) and all(map(_equal, old, new))


def _equal(old: Any, new: Any) -> bool:
    if np.shape(old) != np.shape(new):
        return False
    is_float = np.asarray(old).dtype.kind == "f"
    return bool(
        np.allclose(old, new, 1e-4, 1e-5, equal_nan=True) if is_float else np.all(old == new)
    )


def _draws(stage: Stage) -> list[list[int] | None]:
    """The shape of each random draw of a map.

    It is None within a branch or a loop, where it cannot be told.
    """
    assert stage.input
    graph = traced(stage.function, build(stage.input).element_spec)
    shapes = [op.outputs[0].shape for op in graph.get_operations() if is_draw(op.type)]
    nested = sum(is_draw(node.op) for node in nodes_of(graph)) - len(shapes)
    return [shape.as_list() if shape.rank else None for shape in shapes] + [None] * nested


def _with_draws(dataset: Any, shares: Sequence[float]) -> Any:
    """Return the dataset with constants for its random numbers, so that two forms of a map can be compared."""
    graph = tf.compat.v1.GraphDef.FromString(Opaque(dataset).graph())
    for function in graph.library.function:
        draws = sorted(
            (node for node in function.node_def if is_draw(node.op)), key=lambda node: node.name
        )
        for node, share in zip(draws, itertools.cycle(shares)):
            _fix(function, node, share)
    return Opaque.from_graph(graph.SerializeToString(), dataset.element_spec).dataset


def _fix(function: Any, node: Any, share: float) -> None:
    """Turn a draw into a constant that lies at this share of its range."""
    if node.op not in _UNIFORM | _NORMAL | _WHOLE:
        raise Unproven(f"the random operation {node.op} cannot be compared on batches")
    inputs = [name for name in node.input if not name.startswith("^")]
    kind = node.attr["Tout" if "Tout" in node.attr else "dtype"].type
    sizes = node.attr["Tshape" if "Tshape" in node.attr else "T"].type
    double = tf.float64.as_datatype_enum

    def add(operation: str, output: str, *operands: str, **types: int) -> str:
        added = function.node_def.add(
            name=f"{node.name}/fixed{len(function.node_def)}", op=operation, input=operands
        )
        for name, value in types.items():
            added.attr[name].type = value
        return f"{added.name}:{output}:0"

    def constant(value: float, of_kind: int) -> str:
        name = add("Const", "output", dtype=of_kind)
        function.node_def[-1].attr["value"].tensor.CopyFrom(
            tf.make_tensor_proto(value, tf.as_dtype(of_kind))
        )
        return name

    if node.op in _WHOLE:
        least, beyond = inputs[-2:]
        span = add("Cast", "y", add("Sub", "z", beyond, least, T=kind), SrcT=kind, DstT=double)
        part = add(
            "Cast",
            "y",
            add("Mul", "z", span, constant(share, double), T=double),
            SrcT=double,
            DstT=kind,
        )
        filling = add("AddV2", "z", least, part, T=kind)
    else:
        filling = constant(NormalDist().inv_cdf(share) if node.op in _NORMAL else share, kind)
    node.op, node.input[:] = "Fill", [inputs[0], filling]
    node.attr.clear()
    node.attr["T"].type, node.attr["index_type"].type = kind, sizes
