"""What a training can change besides the weights: variables, attributes, globals and containers."""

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
from dataclasses import dataclass
from typing import Any

import cloudpickle
import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from workbench.capture.blame import closure_of
from workbench.capture.callbacks import is_variable
from workbench.capture.generators import GeneratorCall
from workbench.capture.origins import is_users
from workbench.capture.stages import Stage
from workbench.compat import keras_2, keras_private, tensorflow_private, traces
from workbench.compat.notebook import with_nested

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


def _checksum_of(content: Any) -> dict[Any, Any]:
    """Return the mark of a holder whose only value has these bytes."""
    return {None: Checksum(zlib.crc32(content))}


@dataclass(eq=False)
class Holder:
    """An object whose slots hold values. Where its content is one value, the only slot is None."""

    target: Any
    label: str = ""
    # Only plain values count in Keras's objects, which also hold things of one process.
    plain_only: bool = False
    key: str = ""  # `holders_in` makes it unique among the holders that it finds

    def mark(self) -> dict[Any, Any]:
        """Return what tells later whether each slot has changed."""
        return {None: self.get(None)}

    def is_same(self, old: Any, new: Any) -> bool:
        are_atoms = type(old) is type(new) and isinstance(old, ATOMS)
        return old is new or (are_atoms and bool(old == new))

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


@dataclass(eq=False)
class Attributes(Holder):
    names: Collection[str] | None = None  # None stands for all

    def mark(self) -> dict[Any, Any]:
        names = list(getattr(self.target, "__dict__", ()))
        for cls in type(self.target).__mro__:
            names += [name for name in vars(cls).get("__slots__", ()) if hasattr(self.target, name)]
        return {name: self.get(name) for name in names if self._counts(name)}

    def _counts(self, name: str) -> bool:
        if self.names is not None:
            is_named = name in self.names and name not in _OF_ONE_COPY
            return is_named or name == keras_private.TRAINABLE
        if name == keras_private.MODEL_OF_CALLBACK:
            return not isinstance(self.target, keras.callbacks.Callback)
        return not name.startswith("__")

    def get(self, slot: Any) -> Any:
        if isinstance(getattr(type(self.target), slot, None), types.MemberDescriptorType):
            return getattr(self.target, slot, Absent)
        return vars(self.target).get(slot, Absent)

    def set(self, slot: Any, value: Any) -> None:
        # This goes past a `__setattr__` that tracks or refuses.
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
        if isinstance(self.target, set):
            self.target.update(value)
        else:
            self.target.extend(value)


class Array(Holder):
    def mark(self) -> dict[Any, Any]:
        values = self.get(None)
        if values.size <= _COPIED_UP_TO:
            return {None: values.copy()}
        if values.dtype.kind not in "fiub":
            return _checksum_of(repr(values.tolist()).encode())
        return _checksum_of(np.ascontiguousarray(values))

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
        return _checksum_of(cloudpickle.dumps(self.get(None)))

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
            return _checksum_of(cloudpickle.dumps(self.target))
        return {}


def is_users_code(value: Any) -> bool:
    """Return whether it is a function or a class of the user's, or an instance of such a class."""
    if isinstance(value, types.FunctionType):
        return is_users(value.__code__.co_filename)
    return bool(_users_classes(value))


def _users_classes(value: Any) -> list[type]:
    """Return the classes of the user's that a class or an instance derives from."""
    cls = value if isinstance(value, type) else type(value)
    return list(filter(_is_defined_by_the_user, cls.__mro__))


@functools.cache
def _is_defined_by_the_user(cls: type) -> bool:
    name = cls.__module__
    if not isinstance(name, str):  # the class of a proxy
        return False
    module = sys.modules.get(name) or sys.modules.get(name.partition(".")[0])
    if module is None:  # a worker has copies of the user's helper modules, and does not import them
        is_compiled = types.WrapperDescriptorType in map(type, vars(cls).values())
        return not is_compiled
    return name == "__main__" or _is_users_module(module)


def names_in(code: types.CodeType) -> list[str]:
    """Return the globals and attributes that the code may name, also in a string."""
    words = (word for part in with_nested(code) for word in part.co_names + part.co_consts)
    return [word for word in words if isinstance(word, str)]


Reached = tuple[str, Any]  # a label, and an object


def holders_in(roots: Iterable[Reached], named: Collection[str]) -> list[Holder]:
    """Return all that the roots lead to, with the same order and labels in every process.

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
            is_container_of_keras = plain_only and isinstance(value, list | dict | tuple)
            is_within_keras = is_container_of_keras or isinstance(value, _OF_KERAS)
            for name, part in _parts_of(value, label, named):
                waiting.append((name, part, is_within_keras))
    return found


def _holders_of(
    value: Any, label: str, plain_only: bool, named: Collection[str]
) -> Iterator[Holder]:
    if isinstance(value, types.FunctionType):
        if is_users_code(value):
            yield Globals(value.__globals__, str(value.__module__))
            for name, cell in closure_of(value):
                yield Cell(cell, name)
            yield Attributes(value, label)
    elif isinstance(value, types.ModuleType):
        if _is_users_module(value):
            yield Globals(vars(value), value.__name__)
    elif is_variable(value):
        yield Variable(value, label)
        if isinstance(value, keras.Variable):
            yield Attributes(value, label, plain_only=True, names=())
    elif isinstance(value, _OF_KERAS):
        yield Attributes(value, label, plain_only=True, names=named)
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


def _kind_of_content(value: Any) -> type[Holder] | None:
    match value:
        case np.memmap():  # its file holds the changes
            return None
        case dict():
            return Items
        case list() | set() | collections.deque():
            return Elements
        case np.ndarray():
            return Array
        case tf.lookup.experimental.MutableHashTable():
            return LookupTable
    return Stateful if isinstance(value, _WITH_STATE) else None


def _is_foreign(value: Any) -> bool:
    library = str(type(value).__module__).partition(".")[0]
    return hasattr(value, "__dict__") and not isinstance(value, type) and library not in _LIBRARIES


def _is_users_module(module: types.ModuleType) -> bool:
    file = vars(module).get("__file__")
    return bool(file and is_users(file))


def _parts_of(value: Any, label: str, named: Collection[str]) -> Iterator[Reached]:
    """Yield the objects that `value` leads to directly."""
    if isinstance(value, dict):
        yield from _items(label, value.items())
    elif isinstance(value, list | tuple | collections.deque):
        yield from _items(label, enumerate(value))
    elif isinstance(value, types.FunctionType):
        yield from _parts_of_function(value)
    elif isinstance(value, types.ModuleType) and _is_users_module(value):
        for name, part in vars(value).items():
            if name in named:
                yield f"{label}.{name}", part
    elif isinstance(value, keras.Model):
        yield from _items(f"{label}.layers", enumerate(value.layers))
        yield from _items(f"{label}.metrics", enumerate(keras_private.all_metrics(value)))
        for name, optimizer in keras_private.optimizer_attributes(value).items():
            yield f"{label}.{name}", optimizer
        yield f"{label}.loss", vars(value).get("loss")
    elif isinstance(value, keras.optimizers.Optimizer):
        yield f"{label}.learning_rate", vars(value).get(keras_private.LEARNING_RATE)
        yield label, vars(value).get("inner_optimizer")
    for part in _wrapped_by(value):
        yield label, part
    if isinstance(value, keras.layers.Layer):
        for layer in keras_private.all_layers(value):
            yield f"{label}.{type(layer).__name__}", layer
        yield from _items(f"{label}.weights", enumerate(value.weights))
    for holder in _holders_of(value, label, False, named):
        if isinstance(holder, Attributes):
            for name, part in holder.mark().items():
                yield holder.name_of(name), part
    for cls in _users_classes(value):
        yield cls.__name__, cls
        for name, part in vars(cls).items():
            if callable(part):
                yield f"{cls.__name__}.{name}", part


def _items(label: str, items: Iterable[Any]) -> list[Reached]:
    return [(f"{label}[{key!r}]", item) for key, item in items if not isinstance(item, ATOMS)]


def _parts_of_function(function: types.FunctionType) -> Iterator[Reached]:
    for name, cell in closure_of(function):
        yield name, Cell(cell).get(None)
    if is_users_code(function):
        for name in names_in(function.__code__):
            yield name, function.__globals__.get(name)
        yield f"{function.__name__}.defaults", (function.__defaults__, function.__kwdefaults__)


def _wrapped_by(value: Any) -> list[Any]:
    """Return what lies behind a wrapper that has no state of its own."""
    match value:
        case types.MethodType():
            return [value.__self__, value.__func__]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget, value.fset]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case tensorflow_private.Function():
            return [value.python_function]
        case np.random.Generator():
            return [value.bit_generator]
        case tf.random.Generator():
            return [value.state]
        case Stage():
            return [*value.inputs, *filter(callable, value.arguments.values())]
        case GeneratorCall() | traces.AsTraced() | keras_2.SequenceData():
            return list(vars(value).values())
    return []
