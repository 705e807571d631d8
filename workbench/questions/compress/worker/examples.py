"""The examples that variants are calibrated, judged and timed on, in a file for all workers."""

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
        """Return a TensorSpec for each input. A dimension that differs between batches is None."""
        found = []
        for place, name in enumerate(self.names):
            arrays = [piece.inputs[place] for piece in self.judged + self.training]
            sizes = zip(*(array.shape[1:] for array in arrays), strict=True)
            shape = [size[0] if len(set(size)) == 1 else None for size in sizes]
            found.append(tf.TensorSpec([batch, *shape], arrays[0].dtype, name))
        return found

    def batch(self, size: int) -> Arrays:
        return [np.resize(array, (size, *array.shape[1:])) for array in self.judged[0].inputs]

    def store(self, folder: Path, batch_size: int) -> None:
        (folder / "examples").write_bytes(pickle.dumps(self, protocol=5))
        # The batches are apart, since a worker that times a file needs no other example.
        timed = (self.names, self.batch(1), self.batch(batch_size))
        (folder / "timed").write_bytes(pickle.dumps(timed))

    @classmethod
    def open(cls, folder: Path) -> Self:
        examples: Self = pickle.loads((folder / "examples").read_bytes())
        return examples


def open_timed(folder: Path) -> Any:
    """Return the names of the inputs, a batch of one, and a whole batch."""
    return pickle.loads((folder / "timed").read_bytes())


def _named_structure(inputs: Any) -> Any:
    """Return the structure of `inputs`, with a name for each array that can be an argument's."""
    paths = ["_".join(map(str, path)) for path, _ in keras.tree.flatten_with_path(inputs)]
    names = [re.sub(r"\W", "_", path, flags=re.ASCII).lower() for path in paths]
    usable = {name for name in names if re.match("[a-z]", name) and not iskeyword(name)}
    if len(usable - _IN_THE_CODE) < len(names):
        names = ["x"] if len(names) == 1 else [f"x{place}" for place in range(len(names))]
    return tf.nest.pack_sequence_as(inputs, names)


def read_pieces(dataset: Any, most: int) -> tuple[Any, list[Piece]]:
    """Return the structure of the inputs, and about `most` examples."""
    batches = []
    rows = held_bytes = 0
    for batch in dataset:
        if any(not isinstance(part, tf.Tensor) for part in tf.nest.flatten(batch)):
            raise WorkloadError(
                "compress takes dense tensors, and the data is ragged or sparse. Pad it in a map."
            )
        arrays = tf.nest.map_structure(_array, batch)
        x, labels, weights = keras.utils.unpack_x_y_sample_weight(arrays)
        piece = Piece(tf.nest.flatten(x), labels, weights)
        batches.append(piece)
        rows += len(piece)
        held_bytes += sum(array.nbytes for array in piece.inputs)
        if rows >= most or held_bytes > _MOST_BYTES:
            break
    if not batches:
        raise WorkloadError(EMPTY)
    return _named_structure(x), _shuffled_pieces(batches)


def _array(tensor: Any) -> Any:
    array = np.asarray(tensor.numpy(), object if tensor.dtype == tf.string else None)
    return array.astype(keras.config.floatx()) if array.dtype == np.float64 else array


def _shuffled_pieces(batches: list[Piece]) -> list[Piece]:
    def joined(*parts: Any) -> Any:
        return None if parts[0] is None else np.concatenate(parts)

    def piece_of(rows: Any) -> Piece:
        chosen = tf.nest.map_structure(lambda array: None if array is None else array[rows], whole)
        return Piece(**chosen)

    try:
        whole = tf.nest.map_structure(joined, *map(vars, batches))
    except ValueError:  # their shapes differ
        return batches
    order = np.random.default_rng(0).permutation(sum(map(len, batches)))
    return list(map(piece_of, np.array_split(order, min(_PIECES, len(order)))))
