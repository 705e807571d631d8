"""Find the padding in real batches, and write the function that cuts it off."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.compat.interfaces import ModelLike
from workbench.compat.keras_private import all_layers
from workbench.worker.pipeline import spread
from workbench.worker.restored import Restored
from workbench.worker.rewrites import proof

Path = tuple[Any, ...]  # to a tensor within a batch, which is taken as (x, y, weights)
_BATCHES, _SECONDS = 32, 0.5
_LEAST_CUT = 0.05


@dataclass(frozen=True)
class Padding:
    padded: list[Path]  # the inputs that tell where the padding is
    as_long: list[Path]  # every tensor that has their length
    value: float
    in_front: bool
    share: float  # of all positions
    removable: float  # the share of all positions that lie beyond their batch's longest row
    length: int
    row_lengths: list[int]


def sample(batches: Any) -> list[Any]:
    found = spread.within(batches.take(_BATCHES), _SECONDS, least=2)
    return [batch if isinstance(batch, tuple) else (batch,) for batch in found]


def find(model: ModelLike, batches: list[Any]) -> Padding:
    """The sequence input with the most padding, and those of the same length."""
    tensors = [dict(_leaves(batch)) for batch in batches]
    lengths = {
        path: tuple(batch[path].shape[1] for batch in tensors)
        for path, tensor in tensors[0].items()
        if isinstance(tensor, tf.Tensor) and tensor.shape.rank > 1 and tensor.dtype != tf.string
    }
    value = next(
        (
            layer.mask_value
            for layer in all_layers(model)
            if isinstance(layer, keras.layers.Masking)
        ),
        0,
    )
    spans = {
        (path, in_front): [_row_lengths(batch[path].numpy(), value, in_front) for batch in tensors]
        for path in lengths
        for in_front in (False, True)
        if path[0] == 0 and tensors[0][path].dtype.is_numeric
    }

    def cells(path: Path) -> int:
        return sum(batch[path].shape[0] * batch[path].shape[1] for batch in tensors)

    padding = {key: cells(key[0]) - sum(map(np.sum, rows)) for key, rows in spans.items()}
    if not any(count > _LEAST_CUT * cells(path) for (path, _), count in padding.items()):
        raise proof.Unproven(f"no input of the model is padded with {value:g}")
    main, in_front = max(padding, key=padding.__getitem__)
    as_long = [path for path in lengths if lengths[path] == lengths[main]]
    # An input that is nearly all padding, such as the ids of segments, says nothing about the
    # others.
    padded = [
        path for path in as_long if padding.get((path, in_front), 0) > _LEAST_CUT * cells(path)
    ]
    rows = [
        np.max([spans[path, in_front][at] for path in padded], axis=0) for at in range(len(batches))
    ]
    share, kept = (
        1 - sum(map(np.sum, rows)) / cells(main),
        sum(len(part) * part.max() for part in rows) / cells(main),
    )
    every = np.concatenate(rows).tolist()
    return Padding(
        padded, as_long, value, in_front, float(share), float(1 - kept), max(lengths[main]), every
    )


def _row_lengths(values: Any, padding: float, in_front: bool) -> Any:
    used = (values != padding).reshape(*values.shape[:2], -1).any(axis=2)
    return np.where(
        used.any(axis=1), used.shape[1] - (used if in_front else used[:, ::-1]).argmax(axis=1), 0
    )


def _leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if not isinstance(value, dict | tuple | list):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(item, (*path, key))


def _named(path: Path) -> str:
    return ("x", "y", "weights")[path[0]] + "".join(
        f"[{key!r}]".replace("'", '"') for key in path[1:]
    )


def _trim_function(padding: Padding, batch: Any, cut: list[Path]) -> str:
    span = "[:, start:]" if padding.in_front else "[:, :length]"

    def rebuilt(value: Any, path: Path) -> str:
        if path in cut or not any(other[: len(path)] == path for other in cut):
            return _named(path) + (span if path in cut else "")
        if isinstance(value, dict):
            changed = (
                key for key in value if any(other[: len(path) + 1] == (*path, key) for other in cut)
            )
            items = (
                f"{key!r}: ".replace("'", '"') + rebuilt(value[key], (*path, key))
                for key in changed
            )
            return f"{{**{_named(path)}, {', '.join(items)}}}"
        return f"({', '.join(rebuilt(item, (*path, at)) for at, item in enumerate(value))}{',' * (len(value) == 1)})"

    # The validation may come without weights.
    named = range(2 if any(path[0] for path in cut) else 1)
    rest = (
        [f"*(weights{span} for weights in rest)" if (2,) in cut else "*rest"]
        if len(batch) > 1
        else []
    )
    places = [f"tf.where({_named(path)} != {padding.value:g})[:, 1]" for path in padding.padded]
    used = places[0] if len(places) == 1 else f"tf.concat([{', '.join(places)}], 0)"
    bound = f"length = 1 + tf.maximum(tf.reduce_max({used}), 0)"
    if padding.in_front:
        bound = (
            f"start = tf.minimum(tf.reduce_min({used}), tf.shape({_named(padding.padded[0])},"
            " tf.int64)[1] - 1)"
        )
    return (
        f"def trim({', '.join([*(_named((at,)) for at in named), *(['*rest'] if rest else [])])}):\n"
        f'    """Cut a batch to its longest row."""\n    {bound}\n    return'
        f" {', '.join([*(rebuilt(batch[at], (at,)) for at in named), *rest])}\n"
    )


@dataclass(frozen=True)
class Trimming:
    padding: Padding
    text: str  # defines `trim`

    @property
    def row_length(self) -> str:
        """A function of one example."""
        used = f"tf.reshape({_named(self.padding.padded[0])} != {self.padding.value:g}, "
        shape = f"(tf.shape({_named(self.padding.padded[0])})[0], -1))"
        return (
            f"lambda x, *_: tf.math.count_nonzero(tf.reduce_any({used}{shape}, 1), dtype=tf.int32)"
        )

    @property
    def boundaries(self) -> list[int]:
        return sorted(
            {
                int(length) + 1
                for length in np.quantile(self.padding.row_lengths, [0.25, 0.5, 0.75, 0.9])
            }
        )


def fixed_length_models(model: ModelLike) -> list[Any]:
    """The functional models that refuse rows of another length than their Input's."""
    parts = [part for part in all_layers(model) if isinstance(part, keras.Function)]
    return [
        part
        for part in parts
        if any(len(given.shape) > 1 and given.shape[1] for given in part.inputs)
    ]


def proven_trimming(target: Restored, in_buckets: bool) -> Trimming:
    padding = find(target.model, sample(target.quick_batches()))
    if padding.removable < _LEAST_CUT and not in_buckets:
        raise proof.Unproven(
            'nearly every batch has a row of full length; "bucket" would group rows by length'
        )
    # Rows much shorter than the whole are the ones that show a layer which ignores the mask.
    tried = [_shortest_rows(batch, padding) for batch in sample(target.spread_batches().take(2))]
    padded = [batch if len(batch) > 1 else batch[0] for batch in tried]
    model = proof.moved_copy(target.workload, padded[0])
    before = proof.outcomes(model, padded)
    for part in fixed_length_models(model):
        part.input_spec = None

    def attempt(cut: list[Path]) -> Trimming:
        text = _trim_function(padding, tried[0], cut)
        trim = proof.run_code(text)["trim"]
        with proof.failing_as("the model fails on shorter rows"):
            after = proof.outcomes(model, [trim(*batch) for batch in tried])
        proof.require_same(
            before, after, model, f"{_suspect(model, padding)}: without the padding,"
        )
        return Trimming(padding, text)

    inputs = [path for path in padding.as_long if path[0] == 0]
    try:
        return attempt(padding.as_long)
    except proof.Unproven as reason:  # a label can have that length by chance
        if inputs != padding.as_long:
            with contextlib.suppress(proof.Unproven):
                return attempt(inputs)
        raise reason from None


def _shortest_rows(batch: Any, padding: Padding) -> Any:
    tensors = dict(_leaves(batch))
    if not all(isinstance(part, tf.Tensor) and part.shape.rank for part in tensors.values()):
        return batch
    lengths = _row_lengths(tensors[padding.padded[0]].numpy(), padding.value, padding.in_front)
    rows = np.argsort(lengths)[: max(2, len(lengths) // 2)]
    return proof.few_rows(tf.nest.map_structure(lambda part: tf.gather(part, rows), batch))


def _suspect(model: ModelLike, padding: Padding) -> str:
    layers = [
        layer
        for layer in all_layers(model)
        if not isinstance(layer, keras.Model | keras.layers.InputLayer)
    ]
    embeddings = [layer for layer in layers if isinstance(layer, keras.layers.Embedding)]
    if embeddings and not any(
        getattr(layer, "mask_zero", isinstance(layer, keras.layers.Masking)) for layer in layers
    ):
        return f"the Embedding `{embeddings[0].name}` has no mask_zero=True, so the padding counts"
    if padding.in_front and len(embeddings) > 1:
        return "the padding is in front, so the positions would shift"
    within = {part for layer in layers for part in all_layers(layer)[1:]}
    blind = [
        layer
        for layer in layers
        if type(layer).compute_mask is keras.Layer.compute_mask and layer not in within
    ]
    blind = [layer for layer in blind if not layer.supports_masking]
    return (
        f"the layer `{blind[0].name}` ignores the mask"
        if blind
        else "the model or its loss sees the padding"
    )
