"""A loop's data that is no `tf.data.Dataset`. The step gets its batches as they are."""

import contextlib
import functools
import itertools
import types
from collections.abc import Generator, Iterable, Iterator, Sized
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.generators import GeneratorCall, call_behind
from workbench.errors import BadTypeError, WorkloadError

_SAMPLE = 4  # so many batches show which dimensions vary


def each_batch(data: Any) -> Generator[Any, None, None]:
    """Yield the batches of one epoch. An object with `__getitem__` may never end by itself."""
    count = len(data) if isinstance(data, Sized) else None
    yield from itertools.islice(data, count)


class Batches(GeneratorCall):
    """Batches that can be read again and again, by calling a generator function anew."""

    def __iter__(self) -> Iterator[Any]:
        return self.start()

    @property
    def source(self) -> Any:
        """The user's function, or else their object."""
        return self.args[0] if self.function is each_batch else self.function

    @functools.cached_property
    def _sample(self) -> list[Any]:
        return list(itertools.islice(self, _SAMPLE))

    def as_dataset(self) -> Any:
        """Return the batches as tensors, for the questions that look into one."""
        if not self._sample:
            raise WorkloadError("The data yielded no batch. If it is a generator, pass a new one.")
        signature = tf.nest.map_structure(_common_spec, *map(_as_tensors, self._sample))
        return tf.data.Dataset.from_generator(
            lambda: map(_as_tensors, self), output_signature=signature
        )

    def as_given(self, batch: Any) -> Any:
        """Return a batch of `as_dataset` with the structure and the types of the user's own."""
        example = self._sample[0]
        pairs = zip(tf.nest.flatten(example), tf.nest.flatten(batch), strict=True)
        return tf.nest.pack_sequence_as(example, list(itertools.starmap(_in_type_of, pairs)))


def _common_spec(*tensors: Any) -> Any:
    """Return a spec that fits all these tensors, and any number of rows."""
    shapes = [tensor.shape for tensor in tensors]
    shape = functools.reduce(tf.TensorShape.most_specific_compatible_shape, shapes)
    if shape.rank:
        shape = [None, *shape[1:]]
    return tf.TensorSpec(shape, tensors[0].dtype)


def _in_type_of(example: Any, tensor: Any) -> Any:
    if tf.is_tensor(example) or not isinstance(tensor, tf.Tensor):
        return tensor
    if hasattr(example, "shape"):
        return tensor.numpy()
    return type(example)(tensor.numpy())


def _as_tensors(batch: Any) -> Any:
    def as_tensor(part: Any) -> Any:
        return part if tf.is_tensor(part) else tf.constant(np.asarray(part))

    return tf.nest.map_structure(as_tensor, keras.tree.lists_to_tuples(batch))


def rows_in(batch: Any) -> int:
    """Return the number of examples in a batch."""
    # Every step asks, so the usual batch is not flattened.
    first = batch[0] if type(batch) is tuple else batch
    with contextlib.suppress(AttributeError, IndexError, TypeError):
        return int(first.shape[0])
    for part in tf.nest.flatten(batch):
        if len(getattr(part, "shape", ())):
            return int(part.shape[0])
    return 1


def data_arguments(data: Any) -> dict[str, Any]:
    """Return the arguments of `fit` that stand for a loop's data."""
    if isinstance(data, tf.data.Dataset):
        return {"x": data}
    if isinstance(data, types.GeneratorType):
        return {"x": Batches(**vars(call_behind(data)))}
    if isinstance(data, tuple) and data and all(hasattr(part, "shape") for part in data):
        raise BadTypeError(
            "data must give batches. For arrays, pass"
            " tf.data.Dataset.from_tensor_slices(data).batch(32)."
        )
    if isinstance(data, Iterator):
        raise BadTypeError(
            f"data is a {type(data).__name__}, which can be read only once. Pass its source, or"
            " list(data)."
        )
    is_iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if not is_iterable or isinstance(data, str | bytes | dict):
        raise BadTypeError(
            "data must be a tf.data.Dataset or an iterable of batches, but got a"
            f" {type(data).__name__}."
        )
    batches = Batches(each_batch, (data,), {})
    if not isinstance(data, Sized):
        return {"x": batches}
    if len(data) == 0:
        raise WorkloadError("The training data is empty.")
    return {"x": batches, "steps_per_epoch": len(data)}
