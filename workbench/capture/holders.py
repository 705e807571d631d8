"""What a training can change besides the weights: the user's variables, attributes, globals and containers."""

import argparse
import collections
import contextlib
import functools
import pickle
import random
import sys
import types
import zlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import cloudpickle
import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from workbench.capture.callbacks import is_variable
from workbench.capture.generators import GeneratorCall
from workbench.capture.origins import is_users
from workbench.capture.stages import Stage
from workbench.compat import keras_2, keras_private, tensorflow_private, traces

ATOMS = (str, bytes, int, float, complex, np.generic, type(None))
_COPIED_UP_TO = 1024  # elements; of a larger array only a checksum is kept
_WITH_STATE = (
    pd.DataFrame,
    pd.Series,
    np.random.BitGenerator,
    np.random.RandomState,
    random.Random,
)
_RECORDS = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)
_OF_KERAS = (
    keras.layers.Layer,
    keras.optimizers.Optimizer,
    keras.optimizers.schedules.LearningRateSchedule,
    keras.metrics.Metric,
    keras.losses.Loss,
    keras.regularizers.Regularizer,
    keras.constraints.Constraint,
    tf.Module,
)
_LIBRARIES = {
    "builtins",
    "functools",
    "keras",
    "logging",
    "numpy",
    "tensorflow",
    "tf_keras",
    "typing",
    "workbench",
}
_OF_ONE_COPY = {"built", "jit_compile", "steps_per_execution"}  # Keras and the knobs set these


class Absent:
    """The value of a slot that does not exist."""


class Checksum(int):
    """Stands for a value that is too large to keep."""


class Holder:
    """An object whose slots hold values. Where its content is one value, the only slot is None."""

    def __init__(self, target: Any, label: str = "", plain_only: bool = False) -> None:
        self.target, self.label = target, label
        self.key = label  # unique among the holders that were found together
        # It is Keras's, which also keeps things there that belong to one process.
        self.plain_only = plain_only

    def mark(self) -> dict[Any, Any]:
        """Return what tells later whether each slot has changed."""
        return {None: self.get(None)}

    def is_same(self, old: Any, new: Any) -> bool:
        return old is new or (
            type(old) is type(new) and isinstance(old, ATOMS) and bool(old == new)
        )

    def get(self, slot: Any) -> Any:
        raise NotImplementedError

    def set(self, slot: Any, value: Any) -> None:
        raise NotImplementedError

    def name_of(self, slot: Any) -> str:
        return self.label


class Items(Holder):
    def mark(self) -> dict[Any, Any]:
        return dict(self.target)

    def get(self, slot: Any) -> Any:
        return self.target.get(slot, Absent)

    def set(self, slot: Any, value: Any) -> None:
        if value is Absent:
            self.target.pop(slot, None)
        else:
            self.target[slot] = value

    def name_of(self, slot: Any) -> str:
        return f"{self.label}[{slot!r}]"


class Globals(Items):
    def mark(self) -> dict[Any, Any]:
        return {name: value for name, value in self.target.items() if not name.startswith("__")}

    def name_of(self, slot: Any) -> str:
        return str(slot)


class Attributes(Holder):
    names: Collection[str] | None = None  # None stands for all

    def mark(self) -> dict[Any, Any]:
        slots = (
            name for cls in type(self.target).__mro__ for name in vars(cls).get("__slots__", ())
        )
        names = [
            *getattr(self.target, "__dict__", ()),
            *(name for name in slots if hasattr(self.target, name)),
        ]
        return {name: self.get(name) for name in names if self._counts(name)}

    def _counts(self, name: str) -> bool:
        if self.names is not None:
            return name == keras_private.TRAINABLE or (
                name in self.names and name not in _OF_ONE_COPY
            )
        is_callback = isinstance(self.target, keras.callbacks.Callback)
        return not name.startswith("__") and not (
            is_callback and name == keras_private.MODEL_OF_CALLBACK
        )

    def get(self, slot: Any) -> Any:
        if isinstance(getattr(type(self.target), slot, None), types.MemberDescriptorType):
            return getattr(self.target, slot, Absent)
        return vars(self.target).get(slot, Absent)

    def set(self, slot: Any, value: Any) -> None:
        # Past a `__setattr__` that tracks or refuses.
        owner: Any = type if isinstance(self.target, type) else object
        if value is not Absent:
            owner.__setattr__(self.target, slot, value)
        elif self.get(slot) is not Absent:
            owner.__delattr__(self.target, slot)

    def name_of(self, slot: Any) -> str:
        return f"{self.label}.{slot}"


class Cell(Holder):
    def get(self, slot: Any) -> Any:
        with contextlib.suppress(ValueError):
            return self.target.cell_contents
        return Absent

    def set(self, slot: Any, value: Any) -> None:
        if value is not Absent:
            self.target.cell_contents = value


class Elements(Holder):
    """A list, a deque or a set."""

    def is_same(self, old: Any, new: Any) -> bool:
        return len(old) == len(new) and all(map(super().is_same, old, new))

    def get(self, slot: Any) -> Any:
        return list(self.target)

    def set(self, slot: Any, value: Any) -> None:
        self.target.clear()
        (self.target.update if isinstance(self.target, set) else self.target.extend)(value)


class Array(Holder):
    def mark(self) -> dict[Any, Any]:
        values = self.get(None)
        if values.size <= _COPIED_UP_TO:
            return {None: values.copy()}
        if values.dtype.kind not in "fiub":
            return {None: Checksum(zlib.crc32(repr(values.tolist()).encode()))}
        return {None: Checksum(zlib.crc32(np.ascontiguousarray(values).data))}

    def is_same(self, old: Any, new: Any) -> bool:
        if isinstance(old, Checksum) or isinstance(new, Checksum):
            return type(old) is type(new) and bool(old == new)
        return bool(np.array_equal(old, new, equal_nan=old.dtype.kind == "f"))

    def get(self, slot: Any) -> Any:
        return self.target.view()

    def set(self, slot: Any, value: Any) -> None:
        self.target[...] = value


class Variable(Array):
    def get(self, slot: Any) -> Any:
        return np.asarray(self.target.numpy())

    def set(self, slot: Any, value: Any) -> None:
        self.target.assign(value)


class Stateful(Holder):
    """A table of pandas, or a random generator."""

    def mark(self) -> dict[Any, Any]:
        return {None: Checksum(zlib.crc32(cloudpickle.dumps(self.get(None))))}

    def get(self, slot: Any) -> Any:
        return self.target.__getstate__()

    def set(self, slot: Any, value: Any) -> None:
        self.target.__setstate__(value)


class LookupTable(Stateful):
    def get(self, slot: Any) -> Any:
        return [part.numpy() for part in self.target.export()]

    def set(self, slot: Any, value: Any) -> None:
        self.target.remove(self.target.export()[0])
        self.target.insert(*value)


class Foreign(Holder):
    """An object of another library. A change in it can be seen, but not made again."""

    def mark(self) -> dict[Any, Any]:
        with contextlib.suppress(TypeError, ValueError, pickle.PicklingError):
            return {None: Checksum(zlib.crc32(cloudpickle.dumps(self.target)))}
        return {}


def is_users_code(value: Any) -> bool:
    """Whether it is a function or a class of the user's, or an instance of such a class."""
    if isinstance(value, types.FunctionType):
        return is_users(value.__code__.co_filename)
    return _is_users_class(value if isinstance(value, type) else type(value))


@functools.cache
def _is_users_class(cls: type) -> bool:
    return any(map(_is_defined_by_the_user, cls.__mro__))


def _is_defined_by_the_user(cls: type) -> bool:
    name = cls.__module__
    if not isinstance(name, str):  # the class of a proxy
        return False
    module = sys.modules.get(name) or sys.modules.get(name.partition(".")[0])
    if module is None:  # a worker has copies of the user's helper modules, and does not import them
        is_compiled = any(
            isinstance(each, types.WrapperDescriptorType) for each in vars(cls).values()
        )
        return not is_compiled
    return name == "__main__" or _is_users_module(module)


def names_in(code: types.CodeType) -> list[str]:
    """Return the globals and attributes that the code may name, also in a string."""
    names = [*code.co_names, *(each for each in code.co_consts if isinstance(each, str))]
    return names + [
        name
        for each in code.co_consts
        if isinstance(each, types.CodeType)
        for name in names_in(each)
    ]


Reached = tuple[str, Any]  # a label, and an object


def holders_in(roots: Iterable[Reached], named: Collection[str]) -> list[Holder]:
    """Return all that the roots lead to, in an order and with labels that are the same in every process.

    Of the attributes of Keras's objects, only those count that are in `named`, the names in the
    user's code.
    """
    found: list[Holder] = []
    seen: dict[int, Any] = {}
    labels: collections.Counter[str] = collections.Counter()
    for root in roots:
        waiting = collections.deque([(*root, False)])
        while waiting:
            label, value, plain_only = waiting.popleft()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            for holder in _holders_of(value, label, plain_only, named):
                if isinstance(holder, Globals | Cell) and id(holder.target) in seen:
                    continue
                seen[id(holder.target)] = holder.target
                labels[holder.label] += 1
                holder.key = f"{holder.label}#{labels[holder.label]}"
                found.append(holder)
            is_within_keras = isinstance(value, _OF_KERAS) or (
                plain_only and isinstance(value, list | dict | tuple)
            )
            waiting += (
                (name, part, is_within_keras) for name, part in _parts_of(value, label, named)
            )
    return found


def _holders_of(
    value: Any, label: str, plain_only: bool, named: Collection[str]
) -> Iterator[Holder]:
    if isinstance(value, types.FunctionType):
        if is_users_code(value):
            yield Globals(value.__globals__, str(value.__module__))
            yield from (Cell(cell, name) for name, cell in _closure(value))
            yield Attributes(value, label)
    elif isinstance(value, types.ModuleType):
        if _is_users_module(value):
            yield Globals(vars(value), value.__name__)
    elif is_variable(value):
        yield Variable(value, label)
        if isinstance(value, keras.Variable):
            yield _some_attributes(value, label, ())
    elif isinstance(value, _OF_KERAS):
        yield _some_attributes(value, label, named)
    elif isinstance(value, keras.callbacks.Callback):
        yield Attributes(value, label, plain_only=not is_users_code(value))
    elif kind := _kind_of_content(value):
        yield kind(value, label, plain_only)
        if is_users_code(value):
            yield Attributes(value, label)
    elif is_users_code(value) or isinstance(value, _RECORDS):
        yield Attributes(value, label)
    elif _is_foreign(value):
        yield Foreign(value, label)


def _some_attributes(value: Any, label: str, names: Collection[str]) -> Attributes:
    holder = Attributes(value, label, plain_only=True)
    holder.names = names
    return holder


def _kind_of_content(value: Any) -> type[Holder] | None:
    if isinstance(value, np.memmap):  # its file holds the changes
        return None
    kinds: list[tuple[Any, type[Holder]]] = [
        (dict, Items),
        (list | set | collections.deque, Elements),
        (np.ndarray, Array),
        (_WITH_STATE, Stateful),
        (tf.lookup.experimental.MutableHashTable, LookupTable),
    ]
    return next((kind for classes, kind in kinds if isinstance(value, classes)), None)


def _is_foreign(value: Any) -> bool:
    library = str(type(value).__module__).partition(".")[0]
    return hasattr(value, "__dict__") and not isinstance(value, type) and library not in _LIBRARIES


def _is_users_module(module: types.ModuleType) -> bool:
    file = vars(module).get("__file__")
    return bool(file and is_users(file))


def _closure(function: types.FunctionType) -> Iterator[tuple[str, types.CellType]]:
    return zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)


def _parts_of(value: Any, label: str, named: Collection[str]) -> Iterator[Reached]:
    if isinstance(value, dict):
        yield from (
            (f"{label}[{key!r}]", part)
            for key, part in value.items()
            if not isinstance(part, ATOMS)
        )
    elif isinstance(value, list | tuple | collections.deque):
        yield from (
            (f"{label}[{at}]", part) for at, part in enumerate(value) if not isinstance(part, ATOMS)
        )
    elif isinstance(value, types.FunctionType):
        yield from _parts_of_function(value)
    elif isinstance(value, types.ModuleType) and _is_users_module(value):
        yield from (
            (f"{label}.{name}", part) for name, part in vars(value).items() if name in named
        )
    elif isinstance(value, keras.Model):
        yield from ((f"{label}.layers[{at}]", layer) for at, layer in enumerate(value.layers))
        yield from (
            (f"{label}.metrics[{at}]", each)
            for at, each in enumerate(keras_private.all_metrics(value))
        )
        yield from (
            (f"{label}.{name}", each)
            for name, each in keras_private.optimizer_attributes(value).items()
        )
        yield f"{label}.loss", vars(value).get("loss")
    elif isinstance(value, keras.optimizers.Optimizer):
        yield f"{label}.learning_rate", vars(value).get(keras_private.LEARNING_RATE)
        yield label, vars(value).get("inner_optimizer")
    yield from ((label, part) for part in _wrapped_by(value))
    if isinstance(value, keras.layers.Layer):
        yield from (
            (f"{label}.{type(each).__name__}", each) for each in keras_private.all_layers(value)
        )
        yield from ((f"{label}.weights[{at}]", weight) for at, weight in enumerate(value.weights))
    for holder in _holders_of(value, label, False, named):
        if isinstance(holder, Attributes):
            yield from ((holder.name_of(name), part) for name, part in holder.mark().items())
    if is_users_code(value) and not isinstance(value, types.FunctionType):
        classes = (value if isinstance(value, type) else type(value)).__mro__
        for cls in filter(_is_defined_by_the_user, classes):
            yield cls.__name__, cls
            yield from (
                (f"{cls.__name__}.{name}", part)
                for name, part in vars(cls).items()
                if callable(part)
            )


def _parts_of_function(function: types.FunctionType) -> Iterator[Reached]:
    yield from ((name, Cell(cell).get(None)) for name, cell in _closure(function))
    if is_users_code(function):
        yield from ((name, function.__globals__.get(name)) for name in names_in(function.__code__))
        yield f"{function.__name__}.defaults", (function.__defaults__, function.__kwdefaults__)


def _wrapped_by(value: Any) -> list[Any]:
    """Return what lies behind a wrapper that has no state of its own."""
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, tensorflow_private.Function):
        return [value.python_function]
    if isinstance(value, np.random.Generator):
        return [value.bit_generator]
    if isinstance(value, tf.random.Generator):
        return [value.state]
    if isinstance(value, Stage):
        return [*value.inputs, *filter(callable, value.arguments.values())]
    if isinstance(value, GeneratorCall | traces.AsTraced | keras_2.SequenceData):
        return list(vars(value).values())
    return []
