"""Write the function that cuts the padding off a batch, and show that learning stays the same."""

import contextlib
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.compat.interfaces import ModelLike
from workbench.compat.keras_private import all_layers
from workbench.worker.restored import Restored
from workbench.worker.rewrites import proof
from workbench.worker.rewrites.padding import (
    LEAST_SHARE,
    Padding,
    Path,
    find,
    leaves,
    row_lengths,
    sample,
)
from workbench.worker.rewrites.proof import Unproven

_TRIM = '''\
def trim({parameters}):
    """Cut a batch to its longest row."""
    {bound}
    return {results}
'''
_BUCKETS = """\
.unbatch().bucket_by_sequence_length(
    lambda x, *_: tf.math.count_nonzero(tf.reduce_any({is_used}, 1), dtype=tf.int32),
    {boundaries},
    [{size}] * {buckets},
)"""


@dataclass(frozen=True)
class Trimming:
    padding: Padding
    text: str  # defines `trim`

    def bucket_code(self, batch_size: int | None) -> str:
        """Return the calls that batch a dataset's rows anew, with others of a similar length."""
        row = _code_for(self.padding.padded[0])
        quantiles = np.quantile(self.padding.row_lengths, [0.25, 0.5, 0.75, 0.9])
        boundaries = sorted({int(length) + 1 for length in quantiles})
        return _BUCKETS.format(
            is_used=f"tf.reshape({row} != {self.padding.value:g}, (tf.shape({row})[0], -1))",
            boundaries=boundaries,
            size=batch_size,
            buckets=len(boundaries) + 1,
        )


def proven_trimming(target: Restored, in_buckets: bool) -> Trimming:
    padding = find(target.model, sample(target.quick_batches()))
    if padding.removable < LEAST_SHARE and not in_buckets:
        raise Unproven(
            'nearly every batch has a row of full length; "bucket" would group rows by length'
        )
    batches = [_shortest_rows(batch, padding) for batch in sample(target.spread_batches().take(2))]
    as_given = [batch if len(batch) > 1 else batch[0] for batch in batches]
    model = proof.moved_copy(target.workload, as_given[0])
    before = proof.outcomes(model, as_given)
    allow_any_length(model)

    def attempt(paths: list[Path]) -> Trimming:
        text = _trim_function(padding, batches[0], paths)
        trim = proof.run_code(text)["trim"]
        with proof.failing_as("the model fails on shorter rows"):
            after = proof.outcomes(model, [trim(*batch) for batch in batches])
        cause = _likely_cause(model, padding)
        proof.require_same(before, after, model, f"{cause}: without the padding,")
        return Trimming(padding, text)

    try:
        return attempt(padding.as_long)
    except Unproven:
        # A label can have the inputs' length by chance.
        inputs = [path for path in padding.as_long if path[0] == 0]
        if inputs != padding.as_long:
            with contextlib.suppress(Unproven):
                return attempt(inputs)
        raise


def allow_any_length(model: ModelLike) -> list[Any]:
    """Have functional models take rows of another length than their Input's. Return those."""
    graphs = [part for part in all_layers(model) if isinstance(part, keras.Function)]
    strict = [
        graph
        for graph in graphs
        if any(len(given.shape) > 1 and given.shape[1] for given in graph.inputs)
    ]
    for graph in strict:
        graph.input_spec = None
    return strict


def _shortest_rows(batch: Any, padding: Padding) -> Any:
    """Return the shorter half of the rows, which best show a layer that ignores the mask."""
    if not proof.has_rows(batch):
        return batch
    lengths = row_lengths(dict(leaves(batch))[padding.padded[0]], padding.value, padding.in_front)
    rows = np.argsort(lengths)[: max(2, len(lengths) // 2)]
    return proof.few_rows(tf.nest.map_structure(lambda part: tf.gather(part, rows), batch))


def _trim_function(padding: Padding, batch: Any, paths: list[Path]) -> str:
    """Return the definition of `trim`, which cuts the tensors at these paths."""
    inputs = [_code_for(path) for path in padding.padded]
    used = ", ".join(f"tf.where({name} != {padding.value:g})[:, 1]" for name in inputs)
    if len(inputs) > 1:
        used = f"tf.concat([{used}], 0)"
    if padding.in_front:
        bound = f"start = tf.minimum(tf.reduce_min({used}), tf.shape({inputs[0]}, tf.int64)[1] - 1)"
        index = "[:, start:]"
    else:
        bound = f"length = 1 + tf.maximum(tf.reduce_max({used}), 0)"
        index = "[:, :length]"

    def holds_any(path: Path) -> bool:
        return any(other[: len(path)] == path for other in paths)

    def trimmed(value: Any, path: Path) -> str:
        if path in paths:
            return _code_for(path) + index
        if not holds_any(path):
            return _code_for(path)
        if isinstance(value, dict):
            keys = [key for key in value if holds_any((*path, key))]
            items = [f"{_literal(key)}: {trimmed(value[key], (*path, key))}" for key in keys]
            return f"{{**{_code_for(path)}, {', '.join(items)}}}"
        items = [trimmed(item, (*path, at)) for at, item in enumerate(value)]
        return f"({', '.join(items)})" if len(items) > 1 else f"({items[0]},)"

    parameters = ["x"]
    results = [trimmed(batch[0], (0,))]
    if holds_any((1,)) or holds_any((2,)):
        parameters.append("y")
        results.append(trimmed(batch[1], (1,)))
    if len(batch) > 1:  # the weights have no parameter, since the validation may come without them
        parameters.append("*rest")
        results.append(f"*(weights{index} for weights in rest)" if (2,) in paths else "*rest")
    return _TRIM.format(parameters=", ".join(parameters), bound=bound, results=", ".join(results))


def _code_for(path: Path) -> str:
    return ("x", "y", "weights")[path[0]] + "".join(f"[{_literal(key)}]" for key in path[1:])


def _literal(key: object) -> str:
    return repr(key).replace("'", '"')


def _likely_cause(model: ModelLike, padding: Padding) -> str:
    """Say why the model would notice the padding."""
    layers = [
        layer
        for layer in all_layers(model)
        if not isinstance(layer, keras.Model | keras.layers.InputLayer)
    ]
    embeddings = [layer for layer in layers if isinstance(layer, keras.layers.Embedding)]
    has_mask = any(
        getattr(layer, "mask_zero", isinstance(layer, keras.layers.Masking)) for layer in layers
    )
    if embeddings and not has_mask:
        return f"the Embedding `{embeddings[0].name}` has no mask_zero=True, so the padding counts"
    if padding.in_front and len(embeddings) > 1:
        return "the padding is in front, so the positions would shift"
    sublayers = {part for layer in layers for part in all_layers(layer)[1:]}
    for layer in layers:
        computes_mask = type(layer).compute_mask is not keras.Layer.compute_mask
        if not (computes_mask or layer.supports_masking or layer in sublayers):
            return f"the layer `{layer.name}` ignores the mask"
    return "the model or its loss sees the padding"
