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

_SAMPLE = 4


def each_batch(data: Any) -> Generator[Any, None, None]:
    yield from itertools.islice(data, len(data)) if isinstance(data, Sized) else data  # type: ignore[call-overload]


class Batches(GeneratorCall):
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
        """For the questions that look into a batch. `as_given` undoes it."""
        batches = [_as_tensors(batch) for batch in self._sample]
        if not batches:
            raise WorkloadError("The data yielded no batch. If it is a generator, pass a new one.")

        def spec(*parts: Any) -> Any:
            shape = functools.reduce(
                tf.TensorShape.most_specific_compatible_shape, (part.shape for part in parts)
            )
            return tf.TensorSpec([None, *shape[1:]] if shape.rank else shape, parts[0].dtype)

        signature = tf.nest.map_structure(spec, *batches)
        return tf.data.Dataset.from_generator(
            lambda: map(_as_tensors, self), output_signature=signature
        )

    def as_given(self, batch: Any) -> Any:
        def like(own: Any, tensor: Any) -> Any:
            if tf.is_tensor(own) or not isinstance(tensor, tf.Tensor):
                return tensor
            return tensor.numpy() if hasattr(own, "shape") else type(own)(tensor.numpy())

        parts = itertools.starmap(
            like, zip(tf.nest.flatten(self._sample[0]), tf.nest.flatten(batch), strict=True)
        )
        return tf.nest.pack_sequence_as(self._sample[0], list(parts))


def _as_tensors(batch: Any) -> Any:
    def tensor(part: Any) -> Any:
        return part if tf.is_tensor(part) else tf.constant(np.asarray(part))

    return tf.nest.map_structure(tensor, keras.tree.lists_to_tuples(batch))


def rows_in(batch: Any) -> int:
    """Quick for the usual batch, since it is asked at each step."""
    first = batch[0] if type(batch) is tuple else batch
    with contextlib.suppress(AttributeError, IndexError, TypeError):
        return int(first.shape[0])
    return next(
        (int(part.shape[0]) for part in tf.nest.flatten(batch) if len(getattr(part, "shape", ()))),
        1,
    )


def data_arguments(data: Any) -> dict[str, Any]:
    """The arguments of `fit` that stand for a loop's data."""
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
    if isinstance(data, str | bytes | dict) or not (
        isinstance(data, Iterable) or hasattr(data, "__getitem__")
    ):
        raise BadTypeError(
            "data must be a tf.data.Dataset or an iterable of batches, but got a"
            f" {type(data).__name__}."
        )
    if isinstance(data, Sized) and not len(data):
        raise WorkloadError("The training data is empty.")
    return {"x": Batches(each_batch, (data,), {})} | (
        {"steps_per_epoch": len(data)} if isinstance(data, Sized) else {}
    )
