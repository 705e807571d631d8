"""Find the padding in real batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.compat.interfaces import ModelLike
from workbench.compat.keras_private import all_layers
from workbench.worker.pipeline import spread
from workbench.worker.rewrites.proof import Unproven

# The keys that lead to a tensor within a batch (x, y, weights). `(0, "ids")` is `x["ids"]`.
Path = tuple[Any, ...]
LEAST_SHARE = 0.05  # of all positions; less padding than this is not worth cutting
_BATCHES = 32
_SECONDS = 0.5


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
    """Return the first batches of a dataset, each as a tuple."""
    found = spread.within(batches.take(_BATCHES), _SECONDS, least=2)
    return [batch if isinstance(batch, tuple) else (batch,) for batch in found]


def find(model: ModelLike, batches: list[Any]) -> Padding:
    """Return the padding of the input that has the most, or raise Unproven if none has any."""
    maskings = [layer for layer in all_layers(model) if isinstance(layer, keras.layers.Masking)]
    value = maskings[0].mask_value if maskings else 0
    sequences = _sequences(batches)
    # By input and side: the lengths of the rows in each batch, and the padded positions in all.
    lengths = {}
    padding = {}
    for path, tensors in sequences.items():
        if path[0] == 0 and tensors[0].dtype.is_numeric:
            for in_front in (False, True):
                rows = [row_lengths(tensor, value, in_front) for tensor in tensors]
                lengths[path, in_front] = rows
                padding[path, in_front] = _positions(tensors) - sum(map(np.sum, rows))
    enough = [key for key in padding if padding[key] > LEAST_SHARE * _positions(sequences[key[0]])]
    if not enough:
        raise Unproven(f"no input of the model is padded with {value:g}")

    main, in_front = max(padding, key=padding.__getitem__)
    widths = _widths(sequences[main])
    as_long = [path for path, tensors in sequences.items() if _widths(tensors) == widths]
    # All padded inputs count: one that is nearly all padding, such as the ids of segments, says
    # nothing about the others.
    padded = [path for path in as_long if (path, in_front) in enough]
    by_batch = zip(*(lengths[path, in_front] for path in padded), strict=True)
    rows = [np.max(of_inputs, axis=0) for of_inputs in by_batch]
    all_rows = np.concatenate(rows).tolist()
    kept = sum(len(batch) * int(batch.max()) for batch in rows)
    positions = _positions(sequences[main])
    return Padding(
        padded,
        as_long,
        value,
        in_front,
        share=1 - sum(all_rows) / positions,
        removable=1 - kept / positions,
        length=max(widths),
        row_lengths=all_rows,
    )


def _sequences(batches: list[Any]) -> dict[Path, list[Any]]:
    """Return each tensor that has a second axis, from all batches."""
    tensors = [dict(leaves(batch)) for batch in batches]
    return {
        path: [batch[path] for batch in tensors]
        for path, tensor in tensors[0].items()
        if isinstance(tensor, tf.Tensor) and tensor.shape.rank > 1 and tensor.dtype != tf.string
    }


def _widths(tensors: list[Any]) -> list[int]:
    return [tensor.shape[1] for tensor in tensors]


def _positions(tensors: list[Any]) -> int:
    return sum(len(tensor) * tensor.shape[1] for tensor in tensors)


def row_lengths(tensor: Any, value: float, in_front: bool) -> Any:
    """Return the length of each row without its padding."""
    is_used = (tensor.numpy() != value).reshape(*tensor.shape[:2], -1).any(axis=2)
    padding_first = is_used if in_front else is_used[:, ::-1]
    return np.where(is_used.any(axis=1), tensor.shape[1] - padding_first.argmax(axis=1), 0)


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if not isinstance(value, dict | tuple | list):
        yield path, value
        return
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        yield from leaves(item, (*path, key))
