"""Move maps behind the batch stage, where they give the same results there."""

from typing import Any

import numpy as np
import tensorflow as tf

from workbench.capture.building import build, then
from workbench.capture.stages import Stage, batch_stages, linked
from workbench.compat.datasets import Opaque
from workbench.worker.pipeline import samples
from workbench.worker.rewrites.proof import Unproven, failing_as

_ROWS = 13  # hardly a size of anything else, so an axis of this size is the batch's
_PASSED = frozenset({"shuffle", "repeat", "prefetch", "options", "take", "skip", "assert_cardinality"})
_UNIFORM = {"RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2"}
_NORMAL = {"RandomStandardNormal", "TruncatedNormal", "StatelessRandomNormal", "StatelessRandomNormalV2"}
_WHOLE = {"RandomUniformInt", "StatelessRandomUniformInt", "StatelessRandomUniformIntV2"}


def maps_before_batch(pipeline: Stage) -> tuple[list[Stage], Stage | None]:
    """The maps that nothing but passing stages parts from the batch stage, the nearest first; and that stage."""
    chain = pipeline.chain()
    batch = next((stage for stage in chain if stage.kind == "batch" and stage in batch_stages(pipeline)), None)
    maps = []
    for stage in reversed(chain[: chain.index(batch)]) if batch and "padded_shapes" not in batch.arguments else ():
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
    supply = then(then(samples.held(samples.without_waits(stage.input), 3 * _ROWS), "repeat"), "take", count=3 * _ROWS)
    each = then(stage.after(supply), "batch", batch_size=_ROWS)
    with failing_as(f"the {stage.name} fails on a batch"):
        whole = stage.after(then(supply, "batch", batch_size=_ROWS, drop_remainder=True))
        build(stage.after(then(supply, "batch", batch_size=_ROWS)))  # the size of a batch is not always known
        if not (drawn := _draws(whole)):
            pairs = [(build(each), build(whole))]
        elif not all(shape and shape[0] == _ROWS for shape in drawn):
            raise Unproven(f"the {stage.name} would draw once for a whole batch, and not for each example")
        else:
            pairs = [(_with_draws(build(each), at), _with_draws(build(whole), at)) for at in (0.2, 0.8)]
        if not all(same_elements(*pair) for pair in pairs):
            raise Unproven(f"the {stage.name} gives other results on a batch than on its examples")


def same_elements(first: Any, second: Any) -> bool:
    old, new = ([part.numpy() for part in tf.nest.flatten(list(data), True)] for data in (first, second))
    return len(old) == len(new) and all(map(_equal, old, new))


def _equal(old: Any, new: Any) -> bool:
    if np.shape(old) != np.shape(new):
        return False
    is_float = np.asarray(old).dtype.kind == "f"
    return bool(np.allclose(old, new, 1e-4, 1e-5, equal_nan=True) if is_float else np.all(old == new))


def _is_draw(kind: str) -> bool:
    return ("Random" in kind or kind in {"TruncatedNormal", "Multinomial"}) and "Get" not in kind


def _draws(stage: Stage) -> list[list[int] | None]:
    """The shape of each random draw of a map. It is None within a branch or a loop, where it cannot be told."""
    assert stage.input
    spec, function = build(stage.input).element_spec, getattr(stage.function, "python_function", stage.function)
    graph = tf.function(function).get_concrete_function(*(spec if type(spec) is tuple else (spec,))).graph
    shapes = [op.outputs[0].shape for op in graph.get_operations() if _is_draw(op.type)]
    nested = [node for part in graph.as_graph_def().library.function for node in part.node_def if _is_draw(node.op)]
    return [shape.as_list() if shape.rank else None for shape in shapes] + [None] * len(nested)


def _with_draws(dataset: Any, value: float) -> Any:
    """The dataset with `value` in the place of every random number, so that two forms of a map can be compared."""
    graph = tf.compat.v1.GraphDef.FromString(Opaque(dataset).graph())
    for function in graph.library.function:
        for node in [node for node in function.node_def if _is_draw(node.op)]:
            if node.op not in _UNIFORM | _NORMAL | _WHOLE:
                raise Unproven(f"the random operation {node.op} cannot be compared on batches")
            inputs = [name for name in node.input if not name.startswith("^")]
            kind = node.attr["Tout" if "Tout" in node.attr else "dtype"].type
            sizes = node.attr["Tshape" if "Tshape" in node.attr else "T"].type
            filling = inputs[-2] if node.op in _WHOLE else f"{node.name}/fixed:output:0"  # the least whole number
            if node.op not in _WHOLE:
                constant = function.node_def.add(name=f"{node.name}/fixed", op="Const")
                constant.attr["dtype"].type = kind
                constant.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, tf.as_dtype(kind)))
            node.op, node.input[:] = "Fill", [inputs[0], filling]
            node.attr.clear()
            node.attr["T"].type, node.attr["index_type"].type = kind, sizes
    return Opaque.from_graph(graph.SerializeToString(), dataset.element_spec).dataset
