"""Check a model and the arguments of its `fit`, and convert the data for a worker."""

import inspect
import math
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from workbench.capture.building import to_stage
from workbench.capture.generators import GeneratorCall, call_behind
from workbench.compat import keras_2, libraries
from workbench.compat.libraries import is_a, library_of
from workbench.config.values import count, read_argument, suggestion
from workbench.errors import BadTypeError, BadValueError, WorkloadError

# A burst times training alone: no callbacks, no validation.
_ARRAYS = ("x", "y", "sample_weight")
_USED = (*_ARRAYS, "class_weight", "batch_size", "shuffle", "steps_per_epoch", "validation_split")
# These matter to a full training, and not to a burst.
_OF_SCHEDULE = (
    "initial_epoch",
    "validation_steps",
    "validation_freq",
    "validation_batch_size",
    "verbose",
)
_FAILS_IN_KERAS = "fails_in_keras"

Arguments = Mapping[str, Any]  # of `fit`, by their names


def picked(arguments: Arguments, names: Iterable[str]) -> dict[str, Any]:
    """Return the arguments with these names, as far as they were given."""
    return {name: arguments[name] for name in names if arguments.get(name) is not None}


def _failing_in_keras(message: str) -> WorkloadError:
    error = WorkloadError(message)
    vars(error)[_FAILS_IN_KERAS] = True
    return error


def fails_in_keras(error: WorkloadError) -> bool:
    """Return whether the user's own `fit` could not train either, for the same reason."""
    return _FAILS_IN_KERAS in vars(error)


def check_model(model: Any) -> None:
    if any(cls.__module__.startswith("tensorflow.python.keras") for cls in type(model).__mro__):
        raise WorkloadError(
            "The model is from tensorflow.python.keras, which is private. Use `keras` or"
            " `tf_keras`."
        )
    if not is_a(model, "Model"):
        message = f"model must be a compiled keras.Model, but got a {type(model).__name__}."
        if callable(model):
            message += (
                " For a function that builds one, use Workbench.from_functions, and for a step,"
                " Workbench.from_step."
            )
        raise BadTypeError(message)
    if not libraries.is_compiled(model):
        raise _failing_in_keras(
            f"The model `{model.name}` is not compiled. Call model.compile(optimizer, loss) first. "
            "For a loop of your own, use Workbench.from_step."
        )
    strategy = model.distribute_strategy
    is_mirrored = isinstance(strategy, tf.distribute.MirroredStrategy)
    if strategy.num_replicas_in_sync > 1 and not is_mirrored:
        raise WorkloadError(
            f"The model `{model.name}` was built under {type(strategy).__name__}, which a burst"
            " cannot start. Build it under MirroredStrategy, or under none."
        )


def named_arguments(args: Sequence[Any], kwargs: Arguments, model: Any = None) -> dict[str, Any]:
    """Return the arguments of a call of `fit` by their names.

    Without the model, those of any imported Keras are accepted: Keras 2 only takes three more.
    """
    library = libraries.loaded()[-1] if model is None else library_of(model)
    fit = inspect.signature(library.Model.fit)
    for name in kwargs:
        if name not in fit.parameters:
            raise BadTypeError(
                f"model.fit has no argument {name!r}.{suggestion(name, fit.parameters)} "
                "Workbench takes the arguments of model.fit; knobs go to compare, in a Config."
            )
    # None stands for `self`, and so is left out.
    return picked(fit.bind(None, *args, **kwargs).arguments, fit.parameters)


def training_arguments(named: Arguments) -> dict[str, Any]:
    """Return what a burst uses, with `x` as a Stage, a GeneratorCall, a PyDataset or arrays."""
    arguments = picked(named, _USED)
    if "validation_data" in named:
        arguments.pop("validation_split", None)  # as Keras does
    for name, value in picked(arguments, ("batch_size", "steps_per_epoch")).items():
        arguments[name] = read_argument(name, count, value)
    if "x" not in arguments:
        raise BadTypeError(
            "The training data is missing. Pass it after the model, as to model.fit."
        )
    x = arguments["x"]
    if keras_2.is_sequence(x):
        x = arguments["x"] = keras_2.SequenceData(x, **picked(named, keras_2.SEQUENCE_ARGUMENTS))
    if isinstance(x, tf.data.Dataset | keras.utils.PyDataset | types.GeneratorType):
        _refuse_arguments_for_arrays(arguments)
        arguments.pop("batch_size", None)  # Keras ignores it too
    if isinstance(x, tf.data.Dataset):
        _refuse_if_empty(x.cardinality() == 0)
        arguments.update(x=to_stage(x), shuffle=False)
    elif isinstance(x, keras.utils.PyDataset):
        _refuse_if_empty(x.num_batches == 0)
    elif isinstance(x, types.GeneratorType):
        arguments.update(x=call_behind(x), shuffle=False)
    elif not isinstance(x, GeneratorCall):
        arrays = keras.tree.map_structure(_checked_array, picked(arguments, _ARRAYS))
        _check_rows(keras.tree.flatten(arrays))
        arguments |= arrays
    return arguments


def _refuse_arguments_for_arrays(arguments: Arguments) -> None:
    for name, value in picked(arguments, ("y", "sample_weight", "validation_split")).items():
        if name != "validation_split" or value:
            raise BadValueError(
                f"{name} goes only with arrays. Leave it out, and let the dataset provide it."
            )


def validation_arguments(named: Arguments) -> dict[str, Any] | None:
    """Return `validation_data` in the form of `training_arguments`."""
    data = named.get("validation_data")
    if data is None:
        return None
    given = picked(named, keras_2.SEQUENCE_ARGUMENTS)
    given.update(x=data, batch_size=_validation_batch_size(named))
    if isinstance(data, tuple | list):
        given.update(zip(_ARRAYS, keras.utils.unpack_x_y_sample_weight(data), strict=True))
    return training_arguments(given)


def _validation_batch_size(named: Arguments) -> Any:
    return named.get("validation_batch_size") or named.get("batch_size")


def flat_callbacks(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(keras.tree.flatten(getattr(given, "callbacks", given)))


def given_callbacks(named: Arguments) -> list[Any]:
    """Return the callbacks among the arguments of `fit`.

    `all_callbacks` reports whatever else is in that list.
    """
    given = flat_callbacks(named.get("callbacks"))
    return [each for each in given if is_a(each, "callbacks.Callback")]


def all_callbacks(given: Any) -> list[Any]:
    found = flat_callbacks(given)
    for callback in found:
        if not is_a(callback, "callbacks.Callback"):
            raise BadTypeError(
                "callbacks must be a list of Keras callbacks, but holds a"
                f" {type(callback).__name__}."
            )
    return found


def schedule_arguments(named: Arguments) -> dict[str, Any]:
    return picked(named, _OF_SCHEDULE)


def for_reading(arguments: Arguments, named: Arguments, validation: Any) -> dict[str, Any]:
    """Return the training arguments with what else the knobs read, such as "validation"."""
    if arguments.get("validation_split"):
        validation = {"x": arguments["x"], "batch_size": _validation_batch_size(named) or 32}
    return {
        **arguments,
        "validation": validation,
        "is_unsized": any(_is_unsized(data) and not steps for data, steps in _passes(named)),
        "callbacks": given_callbacks(named),
    }


def _passes(named: Arguments) -> list[tuple[Any, Any]]:
    """Return the data and the given number of steps, of the training and of the validation."""
    return [
        (named.get("x"), named.get("steps_per_epoch")),
        (named.get("validation_data"), named.get("validation_steps")),
    ]


def whole_steps(named: Arguments) -> int | None:
    """Return the number that `steps_per_execution` must divide: Keras 3 never cuts a call short."""
    passes = _passes(named)
    if isinstance(named.get("validation_data"), tf.data.Dataset):
        passes.pop()  # a validation pipeline gets a `take` instead
    return math.gcd(*(_cut_at(*each) for each in passes)) or None


def _cut_at(data: Any, steps: Any) -> int:
    """Return the steps after which a pass over the data is broken off, or 0 if it is not."""
    length = 0
    if isinstance(data, tf.data.Dataset):
        length = int(data.cardinality())
    elif isinstance(data, keras.utils.PyDataset):
        length = data.num_batches or 0
    if not steps or 0 < length <= steps:
        return 0
    return int(steps)


def _is_unsized(data: Any) -> bool:
    if isinstance(data, tf.data.Dataset):
        return bool(data.cardinality() < 0)
    return isinstance(data, types.GeneratorType)


def _checked_array(array: Any) -> Any:
    if array is None:
        return None
    if not hasattr(array, "shape") or len(array.shape) == 0:
        raise WorkloadError(
            f"The training data holds a {type(array).__name__}, which cannot be taken. Pass NumPy"
            " arrays, pandas tables, a tf.data.Dataset (undistributed), a keras.utils.PyDataset or"
            " a generator."
        )
    # Keras would make this copy in every worker.
    if isinstance(array, pd.DataFrame) and all(map(_is_float, array.dtypes)):
        return array.to_numpy(keras.config.floatx())
    if isinstance(array, np.ndarray) and _is_float(array.dtype):
        return array.astype(keras.config.floatx(), copy=False)
    return array


def _is_float(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind == "f"


def _check_rows(arrays: list[Any]) -> None:
    rows = {array.shape[0] for array in arrays if array is not None}
    _refuse_if_empty(not any(rows))
    if len(rows) > 1:
        raise _failing_in_keras(
            f"The arrays differ in length ({sorted(rows)} rows). Give each one row per example."
        )


def _refuse_if_empty(empty: bool) -> None:
    if empty:
        raise _failing_in_keras(
            "The training data is empty. Check its source, any take or skip, and whether"
            " drop_remainder drops the only batch."
        )
