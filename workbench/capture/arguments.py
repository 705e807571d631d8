"""Check a model and the arguments of its `fit`, and convert the data to a form that can be sent to a worker."""

import inspect
import math
import types
from collections.abc import Mapping, Sequence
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
_USED = (
    "x",
    "y",
    "sample_weight",
    "class_weight",
    "batch_size",
    "shuffle",
    "steps_per_epoch",
    "validation_split",
)


def check_model(model: Any) -> None:
    if any(cls.__module__.startswith("tensorflow.python.keras") for cls in type(model).__mro__):
        raise WorkloadError(
            "The model is from tensorflow.python.keras, which is private. Use `keras` or"
            " `tf_keras`."
        )
    if not is_a(model, "Model"):
        hint = (
            " For a function that builds one, use Workbench.from_functions, and for a step,"
            " Workbench.from_step."
        )
        hint = hint if callable(model) else ""
        raise BadTypeError(
            f"model must be a compiled keras.Model, but got a {type(model).__name__}.{hint}"
        )
    if not libraries.is_compiled(model):
        raise WorkloadError(
            f"The model `{model.name}` is not compiled. Call model.compile(optimizer, loss) first. "
            "For a loop of your own, use Workbench.from_step."
        )
    strategy = model.distribute_strategy
    if strategy.num_replicas_in_sync > 1 and not isinstance(
        strategy, tf.distribute.MirroredStrategy
    ):
        raise WorkloadError(
            f"The model `{model.name}` was built under {type(strategy).__name__}, which a burst"
            " cannot start. Build it under MirroredStrategy, or under none."
        )


def named_arguments(
    args: Sequence[Any], kwargs: Mapping[str, Any], model: Any = None
) -> dict[str, Any]:
    """Without the model, those of any Keras that is imported: Keras 2 only takes three more."""
    fit = inspect.signature(
        (libraries.loaded()[-1] if model is None else library_of(model)).Model.fit
    )
    for name in kwargs:
        if name not in fit.parameters:
            raise BadTypeError(
                f"model.fit has no argument {name!r}.{suggestion(name, fit.parameters)} "
                "Workbench takes the arguments of model.fit; knobs go to compare, in a Config."
            )
    named = fit.bind(None, *args, **kwargs).arguments
    return {name: value for name, value in named.items() if name != "self" and value is not None}


def training_arguments(named: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that a burst uses, with `x` as a Stage, a GeneratorCall, a PyDataset or arrays."""
    arguments = {name: named[name] for name in _USED if name in named}
    if "validation_data" in named:
        arguments.pop("validation_split", None)  # as Keras does
    for name in {"batch_size", "steps_per_epoch"} & arguments.keys():
        arguments[name] = read_argument(name, count, arguments[name])
    x = arguments.get("x")
    if x is None:
        raise BadTypeError(
            "The training data is missing. Pass it after the model, as to model.fit."
        )
    if keras_2.is_sequence(x):
        given = {name: named[name] for name in keras_2.SEQUENCE_ARGUMENTS if name in named}
        x = arguments["x"] = keras_2.SequenceData(x, **given)
    if isinstance(x, tf.data.Dataset | keras.utils.PyDataset | types.GeneratorType):
        for name in ("y", "sample_weight", "validation_split"):
            if name in arguments and (name != "validation_split" or arguments[name]):
                raise BadValueError(
                    f"{name} goes only with arrays. Leave it out, and let the dataset provide it."
                )
        arguments.pop("batch_size", None)  # Keras ignores it too
    if isinstance(x, tf.data.Dataset):
        _refuse_if_empty(x.cardinality() == 0)
        arguments |= {"x": to_stage(x), "shuffle": False}
    elif isinstance(x, keras.utils.PyDataset):
        _refuse_if_empty(x.num_batches == 0)
    elif isinstance(x, types.GeneratorType):
        arguments |= {"x": call_behind(x), "shuffle": False}
    elif not isinstance(x, GeneratorCall):
        for name in {"x", "y", "sample_weight"} & arguments.keys():
            arguments[name] = keras.tree.map_structure(_checked_array, arguments[name])
        _check_rows(arguments)
    return arguments


def validation_arguments(named: Mapping[str, Any]) -> dict[str, Any] | None:
    """`validation_data`, in the form of `training_arguments`."""
    if (data := named.get("validation_data")) is None:
        return None
    parts = (
        keras.utils.unpack_x_y_sample_weight(data) if isinstance(data, tuple | list) else (data,)
    )
    given = dict(zip(("x", "y", "sample_weight"), parts, strict=False))
    given["batch_size"] = named.get("validation_batch_size") or named.get("batch_size")
    given |= {name: named.get(name) for name in keras_2.SEQUENCE_ARGUMENTS}
    return training_arguments({name: value for name, value in given.items() if value is not None})


def flat_callbacks(given: Any) -> list[Any]:
    return [] if given is None else list(keras.tree.flatten(getattr(given, "callbacks", given)))


def given_callbacks(named: Mapping[str, Any]) -> list[Any]:
    """Return the callbacks among the arguments of `fit`.

    `all_callbacks` reports whatever else is in that list.
    """
    return [
        each for each in flat_callbacks(named.get("callbacks")) if is_a(each, "callbacks.Callback")
    ]


def all_callbacks(given: Any) -> list[Any]:
    for callback in (found := flat_callbacks(given)):
        if not is_a(callback, "callbacks.Callback"):
            raise BadTypeError(
                "callbacks must be a list of Keras callbacks, but holds a"
                f" {type(callback).__name__}."
            )
    return found


def schedule_arguments(named: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `fit` that matter to a full training, and not to a burst."""
    names = (
        "initial_epoch",
        "validation_steps",
        "validation_freq",
        "validation_batch_size",
        "verbose",
    )
    return {name: named[name] for name in names if name in named}


def for_reading(
    arguments: Mapping[str, Any], named: Mapping[str, Any], validation: Any
) -> dict[str, Any]:
    """The training arguments, with those of the validation under "validation", as the knobs read them."""
    if arguments.get("validation_split"):
        validation = {
            "x": arguments["x"],
            "batch_size": named.get("validation_batch_size") or named.get("batch_size"),
        }
        validation["batch_size"] = validation["batch_size"] or 32
    parts = (("x", "steps_per_epoch"), ("validation_data", "validation_steps"))
    is_unsized = any(_is_unsized(named.get(data)) and not named.get(steps) for data, steps in parts)
    return {
        **arguments,
        "validation": validation,
        "is_unsized": is_unsized,
        "callbacks": given_callbacks(named),
    }


def whole_steps(named: Mapping[str, Any]) -> int | None:
    """Return the number that `steps_per_execution` must divide, since Keras 3 never cuts a call short."""
    counts = [_cut_at(named.get("x"), named.get("steps_per_epoch"))]
    # A pipeline gets a `take` instead.
    if not isinstance(named.get("validation_data"), tf.data.Dataset):
        counts.append(_cut_at(named.get("validation_data"), named.get("validation_steps")))
    return math.gcd(*counts) or None


def _cut_at(data: Any, steps: Any) -> int:
    """Return the steps after which a pass over the data is broken off, or 0 if it runs to the data's end."""
    if not steps:
        return 0
    length = None
    if isinstance(data, tf.data.Dataset):
        length = int(data.cardinality())
    elif isinstance(data, keras.utils.PyDataset):
        length = data.num_batches
    return 0 if 0 < (length or 0) <= steps else int(steps)


def _is_unsized(data: Any) -> bool:
    return (
        bool(data.cardinality() < 0)
        if isinstance(data, tf.data.Dataset)
        else isinstance(data, types.GeneratorType)
    )


def own_callbacks(callbacks: list[Any]) -> list[Any]:
    """The callbacks that run the user's code.

    Keras's own write files, send reports or stop the training.
    """
    plain = ("Callback", "LambdaCallback", "LearningRateScheduler")

    def is_own(callback: Any) -> bool:
        bases = [
            cls
            for cls in type(callback).__mro__
            if cls.__module__.startswith(("keras.", "tf_keras."))
        ]
        return bool(bases) and bases[0].__name__ in plain

    return list(filter(is_own, callbacks))


def watches_batches(callback: Any) -> bool:
    def overrides(hook: str) -> bool:
        usual = getattr(library_of(callback).callbacks.Callback, hook)
        return getattr(getattr(callback, hook), "__func__", None) is not usual

    return any(
        map(
            overrides,
            ("on_train_batch_begin", "on_train_batch_end", "on_batch_begin", "on_batch_end"),
        )
    )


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
    if isinstance(array, pd.DataFrame) and all(
        isinstance(t, np.dtype) and t.kind == "f" for t in array.dtypes
    ):
        return array.to_numpy(keras.config.floatx())
    if isinstance(array, np.ndarray) and array.dtype.kind == "f":
        return array.astype(keras.config.floatx(), copy=False)
    return array


def _check_rows(arguments: Mapping[str, Any]) -> None:
    arrays = keras.tree.flatten([arguments.get(name) for name in ("x", "y", "sample_weight")])
    rows = {array.shape[0] for array in arrays if array is not None}
    _refuse_if_empty(not any(rows))
    if len(rows) > 1:
        raise WorkloadError(
            f"The arrays differ in length ({sorted(rows)} rows). Give each one row per example."
        )


def _refuse_if_empty(empty: bool) -> None:
    if empty:
        raise WorkloadError(
            "The training data is empty. Check its source, any take or skip, and whether"
            " drop_remainder drops the only batch."
        )
