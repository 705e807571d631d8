"""The examples that variants are calibrated, judged and timed on, as NumPy arrays in a file that every worker reads."""

import pickle
import re
from dataclasses import dataclass
from keyword import iskeyword
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from workbench.errors import WorkloadError
from workbench.worker.feed import EMPTY

_PIECES = 25
_MOST_BYTES = 200_000_000
# Names that `Variant.code` uses.
_IN_THE_CODE = {"len", "np", "outputs", "range", "row", "rows", "run"}
Arrays = list[Any]  # the inputs or the outputs of a batch, flattened


@dataclass
class Piece:
    inputs: Arrays
    labels: Any = None
    weights: Any = None

    def __len__(self) -> int:
        return len(self.inputs[0])


@dataclass
class Examples:
    structure: Any  # of the model's input, with a name for each array
    judged: list[Piece]  # drawn at random, so that their spread gives a metric's uncertainty
    training: list[Piece]
    is_validation: bool
    reference: list[Arrays]  # the original's outputs for `judged`
    training_reference: list[Arrays]

    @property
    def names(self) -> list[str]:
        return list(tf.nest.flatten(self.structure))

    @property
    def types(self) -> dict[str, str]:
        return {
            name: array.dtype.name
            for name, array in zip(self.names, self.judged[0].inputs, strict=True)
        }

    def packed(self, inputs: Arrays) -> Any:
        return tf.nest.pack_sequence_as(self.structure, inputs)

    def specs(self, batch: int | None = None) -> list[Any]:
        """A TensorSpec for each input. A dimension that differs between batches is None."""
        found = []
        for place, name in enumerate(self.names):
            arrays = [piece.inputs[place] for piece in (*self.judged, *self.training)]
            sizes = zip(*(array.shape[1:] for array in arrays), strict=True)
            shape = [size[0] if len(set(size)) == 1 else None for size in sizes]
            found.append(tf.TensorSpec([batch, *shape], _dtype(arrays[0]), name))
        return found

    def batch(self, size: int) -> Arrays:
        return [np.resize(array, (size, *array.shape[1:])) for array in self.judged[0].inputs]

    def store(self, folder: Path) -> None:
        (folder / "examples").write_bytes(pickle.dumps(self, protocol=5))
        (folder / "batch").write_bytes(pickle.dumps((self.names, self.judged[0].inputs)))

    @classmethod
    def open(cls, folder: Path) -> Self:
        examples: Self = pickle.loads((folder / "examples").read_bytes())
        return examples


def _dtype(array: Any) -> Any:
    return tf.string if array.dtype.kind in "OS" else tf.as_dtype(array.dtype)


def named_structure(inputs: Any) -> Any:
    """The structure of `inputs`, with a name for each array that is valid as a function's argument."""
    paths = [path for path, _ in keras.tree.flatten_with_path(inputs)]
    names = [re.sub(r"\W", "_", "_".join(map(str, path)), flags=re.ASCII).lower() for path in paths]
    usable = len(set(names)) == len(names) and all(
        re.match("[a-z]", name) and not iskeyword(name) for name in names
    )
    numbered = ["x"] if len(names) == 1 else [f"x{place}" for place in range(len(names))]
    return tf.nest.pack_sequence_as(
        inputs, names if usable and not _IN_THE_CODE & {*names} else numbered
    )


def read_pieces(dataset: Any, most: int) -> tuple[Any, list[Piece]]:
    """The structure of the inputs, and about `most` examples."""
    batches, rows, held, structure = [], 0, 0, None
    for batch in dataset:
        if any(not isinstance(part, tf.Tensor) for part in tf.nest.flatten(batch)):
            raise WorkloadError(
                "compress takes dense tensors, and the data is ragged or sparse. Pad it in a map."
            )
        x, labels, weights = keras.utils.unpack_x_y_sample_weight(
            tf.nest.map_structure(_array, batch)
        )
        structure = structure or named_structure(x)
        batches.append(Piece(tf.nest.flatten(x), labels, weights))
        rows, held = (
            rows + len(batches[-1]),
            held + sum(array.nbytes for array in batches[-1].inputs),
        )
        if rows >= most or held > _MOST_BYTES:
            break
    if not batches:
        raise WorkloadError(EMPTY)
    return structure, _shuffled_pieces(batches)


def _array(tensor: Any) -> Any:
    array = np.asarray(tensor.numpy(), object if tensor.dtype == tf.string else None)
    return array.astype(keras.config.floatx()) if array.dtype == np.float64 else array


def _shuffled_pieces(batches: list[Piece]) -> list[Piece]:
    def joined(*parts: Any) -> Any:
        return None if parts[0] is None else np.concatenate(parts)

    try:
        whole = tf.nest.map_structure(
            joined, *([piece.inputs, piece.labels, piece.weights] for piece in batches)
        )
    except ValueError:  # their shapes differ
        return batches
    order = np.random.default_rng(0).permutation(len(whole[0][0]))
    return [
        Piece(
            *tf.nest.map_structure(
                lambda array, rows=rows: None if array is None else array[rows], whole
            )
        )
        for rows in np.array_split(order, min(_PIECES, len(order)))
    ]
